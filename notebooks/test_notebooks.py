"""Runs each notebook in a fresh kernel: `pytest notebooks`."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_without_warnings_and_is_stored_with_its_figures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = count_figures(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_figures(notebook) == stored > 0
    assert [each.text for each in outputs(notebook) if "Warning: " in each.get("text", "")] == []
