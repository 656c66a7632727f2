"""The notebooks run in a real kernel, say what their text promises, and end on a still picture."""

import nbformat
import pytest
from nbclient import NotebookClient

from support.browser import decoded
from support.paths import ROOT

pytestmark = pytest.mark.slow

NOTEBOOKS = {path.stem: path for path in (ROOT / "notebooks").glob("*.ipynb")}
PRINTED = {
    "streaming": ["1 TiB", "4.2 ml"],
    "ultrasound-poses": ["corrected: largest error 0.00"],
    "property-testing": ["left_share changes", "left_share_by_x changes", "passed"],
}


def text_of(output):
    return output.get("text") or output.get("data", {}).get("text/plain", "")


@pytest.mark.parametrize("name", sorted(NOTEBOOKS))
def test_a_notebook_is_stored_without_outputs(name):
    notebook = nbformat.read(NOTEBOOKS[name], 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert "widgets" not in notebook.metadata


@pytest.mark.parametrize("name", sorted(NOTEBOOKS))
def test_a_notebook_runs(name, tmp_path, monkeypatch, gpu):
    for variable in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):  # so that the kernel is this Python's
        monkeypatch.setenv(variable, str(tmp_path / variable))
    notebook = nbformat.read(NOTEBOOKS[name], 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    for promised in PRINTED[name]:
        assert promised in "".join(map(text_of, outputs))
    assert [one.text for one in outputs if "Warning" in one.get("text", "")] == []
    last = notebook.cells[-1].outputs[-1].data
    assert "application/vnd.jupyter.widget-view+json" not in last
    assert (decoded(last["image/png"]).max(axis=-1) > 60).mean() > 0.05
