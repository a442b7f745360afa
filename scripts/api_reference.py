"""The site's API page, written from `geolip/__init__.pyi` and the docments of the objects that it names."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from fastcore.docments import docments

import geolip

WIDTH = 80  # a longer signature gets one parameter to a line
EXTRAS = ["adapters"]  # modules that `import geolip` leaves out, because each needs the extra of the same name


def public_names() -> dict[str, str]:
    "Each name that `geolip` offers, and the module that defines it, such as `sphere` or `viz.globe`."
    stub = ast.parse(Path(geolip.__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    names = {alias.name: node.module or alias.name for node in imports for alias in node.names}
    for module in EXTRAS:  # read and not imported, which would take seconds
        source = ast.parse(Path(geolip.__file__).with_name(f"{module}.py").read_text(encoding="utf-8"))
        defined = [node.name for node in source.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        names |= {name: module for name in defined if not name.startswith("_")}
    return names


def _tidy(text: str) -> str:
    "Drop module paths and addresses from the text of a signature."
    text = re.sub(r"<(?:function|class) '?([\w.]+)'?(?: at 0x\w+)?>", r"\1", text)
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)


def _signature(name: str, function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    signature = signature.replace(parameters=parameters)
    if inspect.isclass(function):
        signature = signature.replace(return_annotation=signature.empty)
    text = _tidy(f"{name}{signature}")
    if len(text) > WIDTH:
        lines = [str(p) for p in parameters]
        kinds = [p.kind for p in parameters]
        if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
            lines.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
        ending = str(signature.replace(parameters=[]))[1:]
        text = _tidy(f"{name}(\n" + "".join(f"    {line},\n" for line in lines) + ending)
    return f"```python\n{text}\n```"


def _docments(function: Callable[..., Any]) -> dict[str, str | None]:
    "fastcore's `docments`, which cannot itself follow `@delegates` to the generated `__init__` of a dataclass."
    if not (target := getattr(function, "__delwrap__", None)):
        return docments(function, args_kwargs=True)
    owner = target.__globals__[target.__qualname__.partition(".")[0]]
    notes = docments(owner) | docments(FunctionType(function.__code__, function.__globals__))
    return {name: notes.get(name) for name in [*inspect.signature(function).parameters, "return"]}


def _parameters(function: Callable[..., Any]) -> str:
    "A definition list of the parameters that have a docment."
    notes = {name: " ".join(note.split()) for name, note in _docments(function).items() if note}
    return "\n\n".join(f"{'Returns' if k == 'return' else f'`{k}`'}\n: {note}" for k, note in notes.items())


def _doc(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _members(cls: type) -> Iterator[str]:
    "The public methods and properties of `cls`, with those that it inherits from this package."
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("geolip.")]
    for name, member in {name: member for base in ours for name, member in vars(base).items()}.items():
        if name.startswith(("_", "on_")) or name in ("extra_repr", "get_extra_state", "set_extra_state"):
            continue
        if isinstance(member, property | cached_property):
            yield f"::: {{.method}}\n`.{name}`: {_doc(member)}\n:::".replace(": \n", "\n")
        elif inspect.isroutine(method := getattr(cls, name)) and not name.endswith("_request"):  # scikit-learn's
            parts = [_signature(f".{name}", method), _doc(method), _parameters(method)]
            yield "::: {.method}\n" + "\n\n".join(parts) + "\n:::"


def describe(name: str, module: str | None) -> str:
    "Markdown for the public object `name` of `module`: its signature, docstring, docments and members."
    thing = getattr(import_module(f"geolip.{module}"), name)
    if isinstance(thing, dict):
        return "A dictionary with the keys " + ", ".join(f"`{key}`" for key in thing) + "."
    if not callable(thing):
        return _doc(thing)
    parts = [_doc(thing)]
    if module in EXTRAS:
        parts.append(f"Needs the `{module}` extra, and its own import: `from geolip.{module} import {name}`.")
    if not inspect.isclass(thing) or "__init__" in vars(thing):
        parts += [_signature(name, thing)]
        parts += [_parameters(thing)]
    if inspect.isclass(thing):
        if issubclass(thing, dict | tuple):  # a TypedDict or NamedTuple, whose fields are its whole story
            parts += [f"```python\n{inspect.getsource(thing)}```"]
        elif not issubclass(thing, torch.autograd.Function):  # used through `apply` alone
            parts += _members(thing)
    return "\n\n".join(parts)
