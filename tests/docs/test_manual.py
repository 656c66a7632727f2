"""The manual's examples run, and the values in their comments are the true ones."""

import re
import runpy
import shlex
import shutil
import tomllib

import pytest
from PIL import Image, ImageOps
from pydicom.data import get_testdata_file

import xvox
from support.manual import DOCS, look_alike, read_blocks, run_python
from support.paths import ROOT
from support.volumes import numbered, write_nifti
from xvox.cli.main import main

# The gallery and the two tutorials have tests of their own.
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    if (blocks := read_blocks(page, ["python", "sh"]))
    and page.name not in ("gallery.md", "tutorial-atlas.md", "tutorial-light-sheet.md")
}
# These install something, fetch something or take minutes. Each is paired with what runs it.
RUN_ELSEWHERE = {
    "python3 -m venv": ".ci/run",
    "pip install": "nox -s package",
    "xvox demo": "tests/cli/test_commands.py",
    "python -m conformance.": "tests/conformance",
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The files that stand for the reader's own."""
    folder = tmp_path_factory.mktemp("samples")
    write_nifti(folder / "head.nii.gz", numbered((4, 5, 6)))
    write_nifti(folder / "ct.nii.gz", numbered((4, 5, 6)) * 10)
    xvox.phantom(72).vox.save(folder / "brain.ome.zarr")
    xvox.phantom(8).vox.save(folder / "atlas.ome.zarr")
    (folder / "study/ct").mkdir(parents=True)
    shutil.copy(get_testdata_file("CT_small.dcm"), folder / "study/ct")
    return folder


def run_shell(code):
    for line in code.replace("\\\n", " ").splitlines():
        if (words := shlex.split(line, comments=True)) and not line.startswith(
            tuple(RUN_ELSEWHERE)
        ):
            assert words[0] == "xvox"
            assert main(words[1:]) == 0, line


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_examples(page, samples, server, tmp_path, monkeypatch, request):
    if any("render" in code for _, code in PAGES[page]):
        request.getfixturevalue("gpu")
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in PAGES[page]:
        if language == "sh":
            run_shell(code)
        else:
            run_python(code.replace("http://127.0.0.1:8000", server.url), names)


@pytest.mark.slow
def test_the_gallery_shows_what_its_code_draws(gpu):
    drawn = dict(runpy.run_path(str(DOCS / "gallery.py"))["pictures"](samples=1))
    assert set(drawn) == {f"pictures/{path.name}" for path in DOCS.glob("pictures/*.webp")}
    for path, picture in drawn.items():
        with Image.open(DOCS / path) as kept:
            assert look_alike(picture, kept), f"{path} is out of date. Run: nox -s gallery"
            for mirrored in (ImageOps.mirror(picture), ImageOps.flip(picture)):
                assert not look_alike(mirrored, kept), f"{path} would pass if it were mirrored."


def test_the_navigation_has_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    listed = re.findall(r"[\w-]+\.md", str(navigation))
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))


def test_the_readme_links_to_files_that_exist():
    targets = re.findall(r'(?:\]\(|src=")([^)"#]+)', (ROOT / "README.md").read_text("utf-8"))
    assert targets
    assert [link for link in targets if "://" not in link and not (ROOT / link).exists()] == []


def test_the_api_page_has_every_public_name():
    page = (DOCS / "api.md").read_text("utf-8")
    listed = re.findall(r"(?:- |::: xvox\.(?:testing\.)?)(\w+)$", page, re.MULTILINE)
    assert {*xvox.__all__, *xvox.testing.__all__} <= set(listed)
