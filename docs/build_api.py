"""Writes docs/api.md from the docstrings: `python docs/build_api.py`."""

import inspect
import re
from pathlib import Path

import jaxhmm
from jaxhmm import plot

PREAMBLE = """# API reference

Built from the docstrings by `python docs/build_api.py`. The examples run as doctests, with `jax`,
`jnp`, `np` and the documented name in scope.
"""
# Models and data have entries of their own, and the rest serve only the algorithms.
NOT_RESULTS = {"HMM", "MarkovChain", "Problem", "Sequences", "StateSpaceModel", "Tuning"}


def public(module):
    """The module's own classes, functions and namespaces, by name."""
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in sorted(module.__all__)}
    return {
        name: value
        for name, value in inspect.getmembers(module)
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    }


def signature(function):
    """The arguments and their defaults, without the annotations that the prose covers."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    # The repr of a function or an optimiser holds an address; the docstring names the default.
    return re.sub(r"\w+\(\w+=<[^()]*\)|<[^=]*>", "...", str(inspect.Signature(parameters)))


def markdown(docstring):
    """Examples become code, and the entries under `Args:` and its like become lists."""
    paragraphs = []
    for text in docstring.split("\n\n"):
        if text.startswith(">>>"):
            paragraphs.append(f"```pycon\n{text}\n```")
            continue
        text = re.sub(r"\n {8,}", " ", text)
        text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
        paragraphs.append(re.sub(r":\n- ", ":\n\n- ", text))
    return "\n\n".join(paragraphs)


def returned(value):
    """The library's classes that a function, or a class's methods, return."""
    members = vars(value).items() if inspect.isclass(value) else [("", value)]
    for function in (function for name, function in members if not name.startswith("_")):
        result = getattr(function, "__annotations__", {}).get("return")
        ours = inspect.isclass(result) and result.__module__.startswith("jaxhmm.")
        if ours and result.__name__ not in NOT_RESULTS:
            yield result


def entry(name, value, is_result=False):
    is_class = inspect.isclass(value)
    yield f"### {name}"
    if not (is_result or inspect.isabstract(value)):
        yield f"```py\n{name}{signature(value.__init__ if is_class else value)}\n```"
    yield markdown(inspect.getdoc(value) or "")
    for member, method in vars(value).items() if is_class else []:
        function = getattr(method, "fget", getattr(method, "__func__", method))
        if not member.startswith("_") and callable(function) and function.__doc__:
            call = "" if isinstance(method, property) else signature(function)
            yield from (f"#### `{name}.{member}{call}`", markdown(inspect.getdoc(function)))


def build():
    top = public(jaxhmm)
    modules = {name: value for name, value in top.items() if inspect.ismodule(value)}
    parts, results = [PREAMBLE.strip()], {}
    for value in filter(callable, top.values()):
        results |= {cls: cls.__name__ for cls in returned(value)}
    for title, module in {"jaxhmm": jaxhmm, **modules, "plot": plot}.items():
        prefix = "" if module is jaxhmm else f"{title}."
        parts += [f"## {title}", inspect.getdoc(module)]
        for name, value in public(module).items():
            if callable(value) and value not in results:
                parts += entry(prefix + name, value)
    parts += ["## Results"]
    for cls, name in results.items():
        parts += entry(name, cls, is_result=True)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build(), "utf-8")
