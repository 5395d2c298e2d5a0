"""The manual: its examples run, its links lead somewhere, and its reference is complete."""

import inspect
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
SLOW = {"recipes.md": pytest.mark.optimised}
API = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "build_api.py")))
RESULTS = API.result_types()


@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.name, marks=SLOW.get(x.name, ())) for x in EXAMPLES]
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    """A page's ```python blocks run from top to bottom in one namespace."""
    text, module = page.read_text("utf-8"), types.ModuleType(page.stem + "_page")
    if "JAXHMM_TEST_DATA" in text:
        monkeypatch.setenv(
            "JAXHMM_TEST_DATA", str(request.getfixturevalue("data_folder").resolve())
        )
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
    reference = API.build()
    headings = set(re.findall(r"^##+ (\w+)$", reference, re.MULTILINE))
    assert headings >= set(jaxhmm.__all__)
    assert " at 0x" not in reference


def undocumented_arguments(function, text):
    entries = re.findall(r"^ {4}([\w*, ]+):", text, re.MULTILINE)
    known = {"self", "cls", *re.findall(r"\w+", " ".join(entries))}
    return [name for name in inspect.signature(function).parameters if name not in known]


def omissions(value, needs_example):
    """What the docstring of a function or a class leaves out."""
    text, is_class = inspect.getdoc(value) or "", inspect.isclass(value)
    if not inspect.isabstract(value) and value not in RESULTS:
        has_init = is_class and inspect.isfunction(value.__init__)
        yield from undocumented_arguments(value.__init__ if has_init else value, text)
    returns = not is_class and inspect.signature(value).return_annotation not in (None, "None")
    if returns and "\nReturns:\n" not in text:
        yield "Returns"
    if needs_example and ">>> " not in text:
        yield "an example"


@pytest.mark.parametrize("title", API.namespaces())
def test_docstrings_give_arguments_results_and_examples(title):
    missing = {}
    for name, value in API.public(API.namespaces()[title]).items():
        if callable(value):
            missing[name] = list(omissions(value, needs_example=True))
            for member, function, is_property in API.members(value):
                if not is_property:
                    missing[f"{name}.{member}"] = list(omissions(function, needs_example=False))
    assert not [f"{name}: {', '.join(parts)}" for name, parts in missing.items() if parts]
