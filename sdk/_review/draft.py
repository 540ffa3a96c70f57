"""A row's value while it is being corrected.

A field's address is a JSON pointer in which an item has a name in place of its index: the index
that it had in the model's answer, or a new name. So an address means the same field whatever else
is added or removed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from typedraft._extraction.pairing import paired
from typedraft._schemas.parts import fields_of, inside, required_of
from typedraft.grammars.json_text import pointer_keys, pointer_step
from typedraft.grammars.schema.document import Part, SchemaDocument

DEEPEST_BLANK = 8
Tree: TypeAlias = Any
"""A JSON value, in which each list holds one object: its items by their names."""


class DraftNode(NamedTuple):
    address: str
    pointer: str
    """In the value as it is now."""
    name: str
    tree: Tree
    part: Part | None
    is_item: bool = False
    is_optional: bool = False
    """Whether its record may lack it."""


def tree_of(value: Any, original: Any) -> Tree:
    """An item takes the name of the one in `original` that it is most like."""
    if isinstance(value, dict):
        own = original if isinstance(original, dict) else {}
        return {key: tree_of(member, own.get(key)) for key, member in value.items()}
    if not isinstance(value, list):
        return value
    earlier = original if isinstance(original, list) else []
    pairs = dict(enumerate(range(len(value)))) if value == earlier else paired(value, earlier)
    items = {
        str(pairs.get(n, f"new{n}")): tree_of(item, earlier[pairs[n]] if n in pairs else None)
        for n, item in enumerate(value)
    }
    return [items]


def value_of(tree: Tree) -> Any:
    if isinstance(tree, list):
        return [*map(value_of, tree[0].values())]
    return {key: value_of(x) for key, x in tree.items()} if isinstance(tree, dict) else tree


def nodes_of(schema: SchemaDocument, tree: Tree) -> Iterator[DraftNode]:
    """Each before its children. A member that was left out is there too, so it can be filled in."""

    def walk(node: DraftNode) -> Iterator[DraftNode]:
        yield node
        address, pointer, name, tree, part, *_ = node
        if isinstance(tree, list):
            inner = part and inside(schema, part, "items")
            for index, (key, item) in enumerate(tree[0].items()):
                named = f"{name or 'item'} {index + 1}"
                yield from walk(
                    DraftNode(f"{address}/{key}", f"{pointer}/{index}", named, item, inner, True)
                )
        elif isinstance(tree, dict):
            fields, needed = (
                (fields_of(schema, part), required_of(schema, part)) if part else ({}, set())
            )
            for key in fields | tree:
                step, named = pointer_step(key), f"{name} · {key}" if name else key
                own = fields.get(key) or (part and inside(schema, part, "additionalProperties"))
                yield from walk(
                    DraftNode(
                        address + step,
                        pointer + step,
                        named,
                        tree.get(key),
                        own,
                        False,
                        key not in needed,
                    )
                )

    return walk(DraftNode("", "", "", tree, schema.root))


def changed(tree: Tree, address: str, new: Tree = None, *, removes: bool = False) -> Tree:
    """A copy, with that field replaced or taken out."""
    if not address:
        return new
    step = address.split("/")[1]
    [key], rest = pointer_keys(f"/{step}"), address[len(step) + 1 :]
    holder = dict(tree[0] if isinstance(tree, list) else tree)
    if removes and not rest:
        holder.pop(key, None)
    else:
        holder[key] = changed(holder.get(key), rest, new, removes=removes)
    return [holder] if isinstance(tree, list) else holder


def blank(schema: SchemaDocument, part: Part | None, depth: int = 0) -> Tree:
    if part is None or depth > DEEPEST_BLANK or (depth and schema.admits(part, None)):
        return None
    if fields := fields_of(schema, part):
        needed = required_of(schema, part)
        return {key: blank(schema, x, depth + 1) for key, x in fields.items() if key in needed}
    return [{}] if inside(schema, part, "items") else None


def is_container(schema: SchemaDocument, node: DraftNode) -> bool:
    """Also if it is null, and could be one."""
    if node.tree is not None or node.part is None:
        return isinstance(node.tree, dict | list)
    return bool(fields_of(schema, node.part) or inside(schema, node.part, "items"))
