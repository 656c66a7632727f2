"""Tell URLs from paths, and keep a URL's secrets out of messages."""

import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

HTTP = ("http://", "https://")

# Their URLs name a bucket, and not a host.
_OBJECT_STORES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_SCHEME = r"[A-Za-z][\w+.-]*"
# The first alternative matches a password with an unescaped "/" or "?", which cannot be a port.
_USER = re.compile(r"(?<=://)(?:[^/?#@:\[]*:(?!\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@)")
# These schemes name plain paths, in which "?" and "@" are ordinary characters.
_PLAIN = re.compile(r"(?i)(?:file|local|memory|zip|tar)://(?:(?!::).)*(?:::)?|\w+::")


def strip_secrets(url: str) -> str:
    """Drop the user, password and query, since messages and reports get shared."""
    if plain := _PLAIN.match(url):
        return plain[0] + strip_secrets(url[plain.end() :])
    if "://" not in url:
        return url
    return re.split("[?#]" if url.lower().startswith(HTTP) else "[?]", _USER.sub("", url))[0]


def redact(message: str, url: str) -> str:
    """Drop the secrets of ``url``, and of any other URL, from a library's message."""
    user = _USER.search(url)
    secrets = [url.partition("?")[2], user[0][:-1].partition(":")[2] if user else ""]
    message = re.sub(rf"{_SCHEME}://[^\s'\"]+", lambda found: strip_secrets(found[0]), message)
    for secret in filter(None, secrets):
        for spelling in (secret, unquote(secret)):
            message = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "...", message)
    return message


def may_share_options(sources: Iterable[str], address: str) -> bool:
    """Return whether the storage options that were given for ``sources`` may go to ``address``.

    The credentials of one kind of storage, or of one host, never go to another. If all sources are
    local, the options can only be meant for ``address``.
    """
    remote = {_find_host(source) for source in sources if to_local_path(source) is None}
    return not remote or _find_host(address) in remote


def _find_host(url: str) -> tuple[str, str]:
    """Return the scheme and the host of a URL, or of the last link of a chained one."""
    # urlsplit refuses some passwords, and quotes them in its error.
    link = re.split(rf"::(?={_SCHEME}://)", strip_secrets(url))[-1]
    scheme, _, rest = link.lower().partition("://")
    if scheme in _OBJECT_STORES:
        return _OBJECT_STORES[scheme], ""
    return scheme, rest.partition("/")[0]


def to_local_path(source: str | os.PathLike[str]) -> Path | None:
    """Return the source's local path, or None if it is remote.

    The path is absolute, because lazy reads may come after the working directory has changed.
    """
    text = os.fspath(source)
    if text[:5].lower() == "file:" and (text[5:6] == "/" or not os.path.lexists(text)):
        text = _parse_file_url(text[5:])
    elif re.match(rf"(.*::)?{_SCHEME}://", text) and not re.match(r"[A-Za-z]://[^:]*$", text):
        return None
    return Path(text).expanduser().absolute()


def _parse_file_url(text: str) -> str:
    """Accept the forms of RFC 8089, and fsspec's ``file://relative/path``."""
    text = unquote(text, errors="surrogateescape")
    if found := re.fullmatch(r"//([^/]*)(.*)", text, re.DOTALL):
        host, path = found.groups()
        if host.lower() in ("", "localhost", "127.0.0.1", "[::1]", socket.gethostname().lower()):
            text = path
        elif os.name != "nt" or re.fullmatch(r"[A-Za-z][:|].*|\.\.?|~", host):
            text = host + path  # On Windows any other host names a share.
    return re.sub(r"^/?([A-Za-z])[:|]", r"\1:", text) if os.name == "nt" else text


def is_loopback(host: str) -> bool:
    """Return True if a name or an address, without brackets, always means this machine."""
    host = host.lower().removesuffix(".").removeprefix("::ffff:")
    if host in ("localhost", "::1", "::") or host.endswith(".localhost"):
        return True
    try:
        packed = socket.inet_aton(host)
    except (OSError, ValueError):
        return False
    return packed[0] == 127 or not any(packed)
