"""Set-up and checks. ``nox -l`` lists the sessions."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
PYTEST = [
    "pytest",
    "-n",
    "auto",
    "--maxprocesses",
    "4",
    "--dist",
    "loadfile",
    "--no-loadscope-reorder",
]
OPENGL_TESTS = ["tests/render", "tests/viewer/test_view.py", "tests/viewer/test_outputs.py"]
# distributed is here because it must match dask.
UPSTREAM_REPOSITORIES = [
    "pydata/xarray",
    "dask/dask",
    "dask/distributed",
    "zarr-developers/zarr-python",
    "pygfx/wgpu-py",
]

# The commands that install Mesa's software Vulkan driver, by package manager.
DRIVER_COMMANDS = {
    "apt-get": ["apt-get update", "apt-get install -y mesa-vulkan-drivers"],
    "dnf": ["dnf install -y mesa-vulkan-drivers"],
    "pacman": ["pacman -S --needed --noconfirm vulkan-swrast vulkan-icd-loader"],
    "zypper": ["zypper --non-interactive install libvulkan_lvp libvulkan1"],
}
ADAPTER_PROBE = """
from xvox.render.device import find_adapter
try:
    info = find_adapter().info
except RuntimeError:
    print("adapter: none")
else:
    fallback = (info["backend_type"], info["adapter_type"]) == ("OpenGL", "CPU")
    print("adapter:", "fallback" if fallback else "found")
"""
GPU_BENCH_PROBE = """
from importlib.util import find_spec
print("ready" if all(map(find_spec, ["xvox", "vtkmodules", "pytest", "xdist"])) else "incomplete")
"""
# Prints where xvox is imported from, once its widget has found its script.
LOCATION_PROBE = "import xvox, xvox.viewer.notebook; print(xvox.__path__[0])"


def install(session, *groups):
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))
    # As pip does for an installed package. Else each process may compile the source anew.
    session.run("python", "-m", "compileall", "-q", "src", "tests/support", log=False)


def probe_adapter(session, python):
    """Return "found" if wgpu has an adapter, "fallback" for software OpenGL only, or "none"."""
    output = session.run(python, "-c", ADAPTER_PROBE, silent=True, log=False, external=True)
    return "found" if output is None else output.rpartition("adapter:")[2].split()[0]


def as_root():
    """Return the prefix that runs a command as root without a prompt, or None if none does."""
    if os.geteuid() == 0:
        return []
    allowed = shutil.which("sudo") and not subprocess.call(
        ["sudo", "-n", "true"], stderr=subprocess.DEVNULL
    )
    return ["sudo", "-n"] if allowed else None


def ensure_graphics_driver(session, python="python"):
    """A headless Linux machine has no driver: install Mesa's, or say how to."""
    if sys.platform != "linux" or (found := probe_adapter(session, python)) == "found":
        return
    commands = next((lines for tool, lines in DRIVER_COMMANDS.items() if shutil.which(tool)), None)
    if commands and (prefix := as_root()) is not None:
        session.log("wgpu has no graphics driver; installing Mesa's software Vulkan driver")
        for command in commands:
            words = [*prefix, "env", "DEBIAN_FRONTEND=noninteractive", *shlex.split(command)]
            session.run(*words, external=True, silent=True)
        found = probe_adapter(session, python)
    if found != "found":
        remedy = " && ".join(
            f"sudo {command}" for command in commands or DRIVER_COMMANDS["apt-get"]
        )
        complain = session.error if found == "none" else session.warn
        complain(f"wgpu has no Vulkan driver. Install Mesa's with:\n\n    {remedy}\n")


@nox.session
def demo(session):
    """Write, open, check and render a synthetic head; or the volume named after `--`."""
    install(session)
    ensure_graphics_driver(session)
    session.run("xvox", "demo", *session.posargs)


@nox.session
def tests(session):
    """Run the tests; arguments after `--` go to pytest."""
    install(session, "tests")
    ensure_graphics_driver(session)
    session.run(*PYTEST, *session.posargs)


@nox.session
def quick(session):
    """Run the tests that are not marked slow."""
    install(session, "tests")
    ensure_graphics_driver(session)
    session.run(*PYTEST, "-m", "not slow", *session.posargs)


@nox.session(python="3.11", reuse_venv=False)
def lowest(session):
    """Run the tests with the lowest declared version of each dependency and extra."""
    session.install("uv")
    pins = Path(session.create_tmp(), "lowest.txt")
    pins.unlink(missing_ok=True)  # uv would keep the versions in it
    resolve = "uv pip compile -q pyproject.toml --all-extras --no-deps --resolution lowest-direct"
    session.run(*resolve.split(), "-o", pins)
    session.run("uv", "pip", "install", "-q", "-e", ".[all]", "--group", "tests", "-c", pins)
    ensure_graphics_driver(session)
    session.run(*PYTEST, *session.posargs)


@nox.session(reuse_venv=False)
def upstream(session):
    """Run the tests with the development versions of the libraries in `xvox._compat`."""
    install(session, "tests")
    sources = [f"git+https://github.com/{name}" for name in UPSTREAM_REPOSITORIES]
    session.install("--upgrade", *sources)
    ensure_graphics_driver(session)
    # These come first, since their failures name the cause of the others.
    session.run("pytest", "tests/_compat")
    session.run(*PYTEST, *session.posargs)


@nox.session(reuse_venv=False)
def package(session):
    """Install a wheel, and the last commit from git, in new environments; run the demo in each."""
    session.install("build")
    root = Path.cwd()
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name).resolve()
        # The wheel is built from the source distribution, so that is checked too.
        session.run("python", "-m", "build", "--outdir", outside / "dist", silent=True)
        (wheel,) = outside.glob("dist/*.whl")
        for origin, requirement in {"wheel": wheel, "git": f"git+{root.as_uri()}"}.items():
            (outside / origin).mkdir()
            with session.chdir(outside / origin):
                try_installed(session, requirement, root)


def try_installed(session, requirement, root):
    """Install ``requirement`` in a new environment in the working directory, and run the demo."""
    session.run("python", "-m", "venv", "env")
    programs = Path("env", "Scripts" if sys.platform == "win32" else "bin").resolve()
    python, outside = programs / "python", {"external": True, "env": {"PYTHONPATH": None}}
    session.run(python, "-m", "pip", "install", requirement, silent=True, **outside)
    found = session.run(python, "-c", LOCATION_PROBE, silent=True, stderr=None, **outside)
    if not (installed := Path(found.strip()).resolve()).is_relative_to(programs.parent):
        session.error(f"xvox was imported from {installed}, not from the new environment.")
    listing = ["git", "-C", root / "src/xvox", "ls-tree", "-r", "--name-only", "HEAD"]
    if missing := [
        name
        for name in subprocess.check_output(listing, text=True).splitlines()
        if (root / "src/xvox" / name).exists() and not (installed / name).exists()
    ]:
        session.error(f"{requirement} lacks {missing}.")
    ensure_graphics_driver(session, python)
    session.run(programs / "xvox", "demo", **outside)
    if not Path("xvox-demo.png").exists():
        session.error("The demo saved no picture.")


@nox.session
def opengl(session):
    """Run the render tests on wgpu's OpenGL fallback, which needs EGL."""
    install(session, "tests")
    session.run(*PYTEST, *OPENGL_TESTS, *session.posargs, env={"WGPU_BACKEND_TYPE": "OpenGL"})


@nox.session
def lint(session):
    """Check style with ruff, and the layers with import-linter."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session(python=False)
def javascript(session):
    """Check the viewer's JavaScript with tsc and Biome. This needs Node.js."""
    session.run("npm", "install", "--no-package-lock", "--no-audit", "--no-fund", silent=True)
    session.run("npx", "tsc")
    session.run("npx", "biome", "ci", "--error-on-warnings")


@nox.session
def types(session):
    """Check the types of the source with mypy."""
    install(session, "types")
    session.run("mypy", "src")


@nox.session
def docs(session):
    """Build the manual into site/. A broken link or name is an error."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("zensical", "build", "--clean", "--strict")


@nox.session
def gallery(session):
    """Draw the manual's pictures again."""
    install(session, "gallery")
    ensure_graphics_driver(session)
    session.run("python", "docs/gallery.py")


@nox.session
def bench(session):
    """Run the benchmarks, or those named after `--`, and write docs/performance.md."""
    if "gpu" not in session.posargs:
        install(session, "bench")
    elif (
        session.run("python", "-c", GPU_BENCH_PROBE, silent=True, log=False) or ""
    ).strip() != "ready":
        # Installing needs the network, so an environment that has everything is left as it is.
        install(session, "bench", "tests")
    ensure_graphics_driver(session)
    session.run("python", "benchmarks/run.py", *session.posargs)
