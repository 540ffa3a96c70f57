"""Prints docs/api.md from the docstrings and the options' declarations: `make docs`."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import typedraft
from typedraft import ray_data, testing
from typedraft._calls.options import REQUEST_OPTIONS
from typedraft.decoding.options import choices_of, declared
from typedraft.engine.config import EngineConfig

HEAD = """# API reference

<!-- Made by `make docs`. Edit the docstrings, and not this page. -->

Only these names are public. All but the last two are imported from `typedraft`."""
ALIASES = {
    "Seen": "`Seen[int]` or `Seen[str]` is a value that the user wrote or a tool returned.",
    "Context": "`Context[Database]` marks a tool's parameter that gets the run's `context`.",
    "Verbatim": "A `str` that the masks hold to a stretch of the last user message.",
}
"""These have no docstring when the code runs."""


def page() -> Iterator[str]:
    yield HEAD
    yield "## Request options"
    yield "Keywords of each verb of `LLM`, and of `Agent`."
    yield option_table(REQUEST_OPTIONS)
    yield "## Engine options"
    yield "Keywords of `LLM`, and with dashes, flags of the commands that load a model."
    yield option_table(declared(EngineConfig))
    public = {name: getattr(typedraft, name) for name in typedraft.__all__}
    errors = {name: public.pop(name) for name in list(public) if name.endswith("Error")}
    yield "## Errors"
    yield table(["Error", "Meaning"], [[f"`{name}`", doc(kind)] for name, kind in errors.items()])
    public |= {"testing.ScriptedLLM": testing.ScriptedLLM, "ray_data.extract": ray_data.extract}
    for name, thing in public.items():
        yield f"## {name}"
        yield from entry(name, thing)


def entry(name: str, thing: Any) -> Iterator[str]:
    if name in ALIASES:
        yield ALIASES[name]
        return
    if inspect.isfunction(thing) or has_own_constructor(thing):
        yield f"`{call(name, thing)}`"
    yield inspect.getdoc(thing) or ""
    if thing is typedraft.SpeculativeConfig:
        yield option_table(declared(thing))
    elif inspect.isclass(thing) and (rows := [*members(thing)]):
        yield table(["Member", "Meaning"], rows)


def has_own_constructor(kind: type) -> bool:
    made_by_typedraft = kind is typedraft.Constraint or kind is typedraft.Proposer
    generated = dataclasses.is_dataclass(kind) and vars(kind)["__dataclass_params__"].init
    return "__init__" in vars(kind) and not (made_by_typedraft or generated)


def members(kind: type) -> Iterator[list[str]]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    assert isinstance(definition, ast.ClassDef)
    options = declared(kind) if dataclasses.is_dataclass(kind) else {}
    for node, following in pairwise([*definition.body, None]):
        match node:
            case ast.AnnAssign(ast.Name(name), annotation) if (
                name[0] != "_" and name not in options
            ):
                yield [f"`{name}: {ast.unparse(annotation)}`", docstring_in(following)]
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if name[0] != "_":
                member = getattr(kind, name)
                shown = name if isinstance(member, property) else call(name, member)
                awaited = "await " if inspect.iscoroutinefunction(member) else ""
                yield [f"`{awaited}{shown}`", doc(member)]


def docstring_in(node: ast.AST | None) -> str:
    match node:
        case ast.Expr(ast.Constant(str(text))):
            return text
    return ""


def call(name: str, function: Any) -> str:
    """Without annotations, which an editor shows better."""
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def option_table(options: Mapping[str, dataclasses.Field[Any]]) -> str:
    rows = []
    for name, option in options.items():
        meaning, default = option.metadata["meaning"], option.default
        if option.type is not bool and (choices := [*filter(None, choices_of(option.type))]):
            meaning += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
        is_plain = isinstance(default, str | int | float)
        rows.append([f"`{name}`", f"`{default!r}`" if is_plain else "", meaning])
    return table(["Option", "Default", "Meaning"], rows)


def table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = (re.sub(r"\s+", " ", cell).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def doc(thing: Any) -> str:
    return inspect.getdoc(thing) or ""


if __name__ == "__main__":
    print("\n\n".join(page()))
