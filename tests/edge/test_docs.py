"""Runs the ```python blocks of each page of the manual, top to bottom in one namespace."""

import re
import runpy
import sys
import types
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

import jaxhmm

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    text, module = page.read_text("utf-8"), types.ModuleType(page.stem + "_page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    pyplot.switch_backend("agg")
    with jax.numpy_rank_promotion("allow"):  # As it is for a reader.
        for block in BLOCK.finditer(text):
            # Blank lines in front make a traceback give the page's own line numbers.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(source, page, "exec"), vars(module))
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_covers_every_public_name():
    reference = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["build"]()
    headings = set(re.findall(r"^##+ (\w+)$", reference, re.MULTILINE))
    assert headings >= set(jaxhmm.__all__)
    assert " at 0x" not in reference
