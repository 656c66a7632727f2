"""Parse ``storage_options`` for HTTP, and choose the proxy and credentials of each request."""

import base64
import contextlib
import ipaddress
import netrc
import os
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from xvox.storage.urls import is_loopback

_REQUEST_OPTIONS = ("auth", "cookies", "params", "proxy", "proxy_auth", "proxy_headers", "ssl")

_Origin = tuple[str, str | None, int | None]


@dataclass(frozen=True, repr=False)
class HttpOptions:
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 10.0
    retries: int = 5
    connections: int = 16
    forbidden_is_absent: bool = False
    check_etags: bool = True
    # None uses the environment's proxies. True uses its .netrc as well.
    trust_env: bool | None = None
    request: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "HttpOptions":
        # fsspec's users put some options under client_kwargs, and pass anon for any public bucket.
        flat = {**given.get("client_kwargs", {}), **given}
        flat = {key: flat[key] for key in flat if key not in ("client_kwargs", "anon")}
        request = {key: flat.pop(key) for key in _REQUEST_OPTIONS if key in flat}
        known = [option.name for option in fields(cls) if option.name != "request"]
        if unknown := [key for key in flat if key not in known]:
            raise TypeError(
                f"For HTTP, storage_options takes {[*known, *_REQUEST_OPTIONS]}, not {unknown}."
            )
        if hasattr(timeout := flat.get("timeout"), "sock_read"):  # an aiohttp.ClientTimeout
            flat["timeout"] = flat["timeout"].sock_read or getattr(timeout, "total", None)
        flat["headers"] = dict(flat.get("headers") or {})
        return cls(**flat, request=request)

    def __post_init__(self) -> None:
        for name, least in (("timeout", 1e-3), ("retries", 0), ("connections", 1)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= least:
                raise ValueError(f"storage_options needs a {name} of {least} or more: {value!r}.")


def parse_url(text: str, base: URL | None = None) -> URL:
    """Escape only what a request cannot hold, since a signature covers a URL's exact text."""
    parts = re.match(r"((?:[A-Za-z][\w+.-]*:)?//[^/?#]*)?([^?#]*)\??([^#]*)", text.strip())
    assert parts is not None
    path = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", parts[2])
    rest = URL.build(path=_escape(path), query_string=_escape(parts[3]), encoded=True)
    try:
        start = URL(parts[1] or "")
        url = start if base is None else base.join(start)
        if url.scheme not in ("http", "https") or not (url.host and url.port):
            raise ValueError
        return url.join(rest)
    except ValueError:
        # yarl's error may quote the password.
        cause = "its URL" if base is None else "the URL that it is redirected to"
        raise ConnectionError(
            f"{cause} is not valid; check the host and port, and percent-encode a password"
        ) from None


def _escape(text: str) -> str:
    return re.sub(r"[^!-~]+", lambda found: quote(found[0], errors="surrogateescape"), text)


def get_origin(url: URL) -> _Origin:
    return url.scheme, url.raw_host, url.port


class Routes:
    """The credentials, cookies and proxies of one opening. Use it on the client's loop."""

    def __init__(self, url: str, options: HttpOptions) -> None:
        self.options, self._url = options, url
        self._origins: dict[_Origin, tuple[dict[str, Any], aiohttp.CookieJar]] = {}

    def __reduce__(self) -> Any:
        return Routes, (self._url, self.options)

    def make_first_url(self, text: str) -> URL:
        if params := self.options.request.get("params"):
            text += ("&" if "?" in text else "?") + URL().with_query(params).raw_query_string
        return parse_url(text)

    def make_arguments(self, url: URL) -> dict[str, Any]:
        """Return aiohttp's keywords for a request to ``url``."""
        if (origin := get_origin(url)) not in self._origins:
            self._origins[origin] = self._set_up(url)
        arguments, jar = self._origins[origin]
        headers = dict(arguments["headers"])
        if url.raw_user is not None or url.raw_password is not None:
            headers.setdefault("authorization", _encode_basic_auth(url.user, url.password))
        return arguments | {"headers": headers, "cookies": jar.filter_cookies(url) or None}

    def keep_cookies(self, url: URL, response: aiohttp.ClientResponse) -> None:
        self._origins[get_origin(url)][1].update_cookies(response.cookies, url)

    def _set_up(self, url: URL) -> tuple[dict[str, Any], aiohttp.CookieJar]:
        given = self.options.request
        jar = aiohttp.CookieJar(unsafe=True)
        headers: dict[str, str] = {}
        own = parse_url(self._url)
        is_own = get_origin(url) == get_origin(own)
        if self.options.trust_env and (login := _read_netrc_login(url.host or "", is_own)):
            headers["authorization"] = login
        if is_own:
            if own.raw_user is not None or own.raw_password is not None:
                headers["authorization"] = _encode_basic_auth(own.user, own.password)
            if auth := given.get("auth"):
                headers["authorization"] = _encode_basic_auth(*auth)
            headers |= {name.lower(): value for name, value in self.options.headers.items()}
            jar.update_cookies(given.get("cookies") or {})
        arguments = {name: given[name] for name in ("ssl", "proxy_headers") if name in given}
        return arguments | {"headers": headers, "proxy": self._choose_proxy(url)}, jar

    def _choose_proxy(self, url: URL) -> URL | None:
        text = self.options.request.get("proxy")
        if text is None and self.options.trust_env is not False:
            text = _find_environment_proxy(url)
        if not text:
            return None
        try:
            proxy = parse_url(str(text) if "://" in str(text) else f"http://{text}")
        except ConnectionError:
            raise ConnectionError(
                "the proxy is not a valid http:// or https:// URL; correct it, or ignore the "
                "environment's with storage_options={'trust_env': False}"
            ) from None
        login = self.options.request.get("proxy_auth")
        return proxy.with_user(login[0]).with_password(login[1]) if login else proxy


def _encode_basic_auth(user: str | None, password: str | None, encoding: str = "latin1") -> str:
    pair = f"{user or ''}:{password or ''}"
    try:
        data = pair.encode(encoding)
    except UnicodeEncodeError:
        data = pair.encode()
    return f"Basic {base64.b64encode(data).decode()}"


def _read_netrc_login(host: str, is_own: bool) -> str | None:
    """Use the ``default`` entry only for the opened host, and not for the target of a redirect."""
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return None
    entry = hosts.get(host) or (hosts.get("default") if is_own else None)
    return _encode_basic_auth(entry[0], entry[2]) if entry else None


def _find_environment_proxy(url: URL) -> str | None:
    proxies, host = urllib.request.getproxies(), url.host or ""
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or is_loopback(host) or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    # pip and curl also take networks in no_proxy, which urllib does not.
    for exempt in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
    return proxy
