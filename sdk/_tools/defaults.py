"""The arguments that a function gets without the model having written them."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python

from typedraft._schemas.parts import branches, fields_of, inside
from typedraft._tools.signature import is_record
from typedraft.grammars.schema.document import Part, SchemaDocument


def own_defaults(fn: Callable[..., Any] | None) -> dict[str, Any]:
    """Those in its signature, which has the keywords of a `partial` too."""
    if fn is None or is_record(fn):  # whose defaults are its fields'
        return {}
    with contextlib.suppress(ValueError):  # it has no signature
        parameters = inspect.signature(fn).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}
    return {}


def with_defaults(value: Any, document: SchemaDocument, part: Part | None = None) -> Any:
    """Those that the schema declares, at any depth."""
    part = part or document.root
    if isinstance(value, list) and (item := inside(document, part, "items")):
        return [with_defaults(each, document, item) for each in value]
    if not isinstance(value, dict):
        return value
    filled = dict(value)
    for name, field in fields_of(document, part).items():
        if name in value:
            filled[name] = with_defaults(value[name], document, field)
        elif declaring := [x for x in branches(document, field) if "default" in x.schema]:
            filled[name] = declaring[0].schema["default"]
    return filled


def as_json(value: Any) -> Any:
    """A `Decimal` becomes a number, so that a rule can compare it with one."""
    if isinstance(value, Mapping):
        return {str(as_json(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(as_json, value)]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return to_jsonable_python(value, fallback=repr)
