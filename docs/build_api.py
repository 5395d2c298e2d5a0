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
NOT_RESULTS = {"HMM", "MarkovChain", "Problem", "Sequences", "StateSpaceModel", "Adaptation"}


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
    """Examples become code, the entries under `Args:` and its like a list, and `Returns:` prose."""
    paragraphs = []
    for text in re.split(r"\n\n|\n(?=\w+:\n)", docstring):
        heading, _, body = text.partition("\n")
        if text.startswith(">>>"):
            paragraphs.append(f"```pycon\n{text}\n```")
        elif heading == "Returns:":
            paragraphs.append(" ".join(text.split()))
        elif re.fullmatch(r"\w+:", heading):
            entries = re.sub(r"\n {8,}", " ", body)
            paragraphs += [heading, re.sub(r"(?m)^ {4}([\w*, ]+): ", r"- `\1`: ", entries)]
        else:
            paragraphs.append(text)
    return "\n\n".join(paragraphs)


def returned(value):
    """The library's classes that a function, or a class's methods, return."""
    named = vars(value).items() if inspect.isclass(value) else [("", value)]
    for function in (function for name, function in named if not name.startswith("_")):
        result = getattr(function, "__annotations__", {}).get("return")
        ours = inspect.isclass(result) and result.__module__.startswith("jaxhmm.")
        if ours and result.__name__ not in NOT_RESULTS:
            yield result


def members(value):
    """The name and function of each method or property that a class documents, and which it is."""
    for name, member in vars(value).items() if inspect.isclass(value) else []:
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if not name.startswith("_") and callable(function) and function.__doc__:
            yield name, function, isinstance(member, property)


def entry(name, value, is_result=False):
    is_class = inspect.isclass(value)
    yield f"### {name}"
    if not (is_result or inspect.isabstract(value)):
        yield f"```py\n{name}{signature(value.__init__ if is_class else value)}\n```"
    yield markdown(inspect.getdoc(value) or "")
    for member, function, is_property in members(value):
        call = "" if is_property else signature(function)
        yield from (f"#### `{name}.{member}{call}`", markdown(inspect.getdoc(function)))


def namespaces():
    """The package and its public submodules, by name."""
    modules = {name: value for name, value in public(jaxhmm).items() if inspect.ismodule(value)}
    return {"jaxhmm": jaxhmm, **modules, "plot": plot}


def result_types():
    """The classes that users receive and never build, with their names."""
    functions = filter(callable, public(jaxhmm).values())
    return {cls: cls.__name__ for value in functions for cls in returned(value)}


def build():
    parts, results = [PREAMBLE.strip()], result_types()
    for title, module in namespaces().items():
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
