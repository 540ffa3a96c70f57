"""Finds the parts of a schema that describe a field or an item, through references and unions."""

from typedraft.grammars.json_text import pointer_keys
from typedraft.grammars.schema.document import Part, SchemaDocument


def branches(document: SchemaDocument, part: Part) -> list[Part]:
    """The part, and all that it refers to or has as alternatives."""
    found = {id(part.schema): part}
    stack = [part] if isinstance(part.schema, dict) else []
    while stack:
        each = stack.pop(0)
        more = [document.target(each)] if "$ref" in each.schema else []
        for keyword in ("allOf", "anyOf", "oneOf"):
            more += [
                document.child(each, keyword, n) for n in range(len(each.schema.get(keyword, ())))
            ]
        for inner in more:
            if (
                isinstance(inner.schema, dict)
                and found.setdefault(id(inner.schema), inner) is inner
            ):
                stack.append(inner)
    return [each for each in found.values() if isinstance(each.schema, dict)]


def inside(document: SchemaDocument, part: Part, keyword: str) -> Part | None:
    having = (x for x in branches(document, part) if isinstance(x.schema.get(keyword), dict))
    return next((document.child(each, keyword) for each in having), None)


def fields_of(document: SchemaDocument, part: Part) -> dict[str, Part]:
    return {
        name: document.child(each, "properties", name)
        for each in branches(document, part)
        for name in each.schema.get("properties", ())
    }


def required_of(document: SchemaDocument, part: Part) -> set[str]:
    return {name for each in branches(document, part) for name in each.schema.get("required", ())}


def part_at(document: SchemaDocument, pointer: str) -> Part | None:
    part: Part | None = document.root
    for key in pointer_keys(pointer):
        if part:
            inner = (inside(document, part, name) for name in ("items", "additionalProperties"))
            part = fields_of(document, part).get(key) or next(filter(None, inner), None)
    return part
