"""A schema reduced to what a grammar can say: each value is one of a few plain shapes."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from typedraft.grammars import budget
from typedraft.grammars.expr import Expr
from typedraft.grammars.schema.validation import identity
from typedraft.grammars.spellings.slots import Slot


@dataclass(eq=False)
class Node:
    """A union of shapes. Nodes refer to each other, in cycles too."""

    place: str
    shapes: list["Shape"] = field(default_factory=list)


@dataclass(eq=False)
class Constant:
    value: Any

    @property
    def identity(self) -> Hashable:
        return identity(self.value)


@dataclass(eq=False)
class Text:
    """A string whose characters match all of `like` and none of `unlike`."""

    like: tuple[Expr, ...] = ()
    unlike: tuple[Expr, ...] = ()
    slot: Slot | None = None


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool


@dataclass(eq=False)
class Number:
    integer: bool
    low: Bound | None = None
    high: Bound | None = None
    multiple: Fraction | None = None
    """A whole number for an integer, and otherwise 1/n."""
    slot: Slot | None = None


@dataclass(eq=False)
class Array:
    prefix: list[Node]
    rest: Node
    low: int = 0
    high: int | None = None
    distinct: bool = False
    """Set only where `rest` is a few constants and there is no prefix."""


@dataclass(eq=False)
class Object:
    """Declared members in order, then from `low` to `high` others."""

    members: dict[str, Node]
    required: set[str]
    others: list[tuple[Text, Node]]
    low: int = 0
    high: int | None = None
    nonempty: bool = False
    is_narrowed: bool = False
    """Whether the schema allows further keys, which the model is not to write."""


Shape: TypeAlias = Constant | Text | Number | Array | Object


def json_type(shape: Shape) -> str:
    if not isinstance(shape, Constant):
        return {Text: "string", Number: "number", Array: "array", Object: "object"}[type(shape)]
    names = {str: "string", int: "number", float: "number", list: "array", dict: "object"}
    return names.get(type(shape.value), "literal")


def needed_nodes(shape: Shape) -> list[Node]:
    """The nodes that every value of this shape has a value of."""
    if isinstance(shape, Array):
        return [*shape.prefix, shape.rest][: shape.low]
    if isinstance(shape, Object):
        return [node for key, node in shape.members.items() if key in shape.required]
    return []


def prune(nodes: Iterable[Node]) -> dict[Node, Node]:
    """Drops the shapes that no finite value has. Maps each node left empty to the cause."""
    alive: set[Node] = set()

    def possible(shape: Shape) -> bool:
        if isinstance(shape, Object) and (shape.low or shape.nonempty):
            choices = [node for _, node in shape.others]
            if alive.isdisjoint(choices if shape.low else [*choices, *shape.members.values()]):
                return False
        return alive.issuperset(needed_nodes(shape))

    dead = list(nodes)[::-1]  # children tend to come after their parents
    everything = list(dead)
    while True:
        budget.check()
        for node in dead:
            if any(map(possible, node.shapes)):
                alive.add(node)
        if alive.isdisjoint(dead):
            break
        dead = [node for node in dead if node not in alive]
    causes = {
        node: next((n for s in node.shapes for n in needed_nodes(s) if n not in alive), node)
        for node in dead
    }
    for node in everything:
        node.shapes = [*filter(possible, node.shapes)]
    return causes


def exclusive(groups: list[list[Shape]]) -> bool:
    """True only if no value can have a shape from two groups."""
    # Thousands of branches are commonly a constant each, which need no comparing in pairs.
    constants = [{s.identity for s in group if isinstance(s, Constant)} for group in groups]
    if len(set().union(*constants)) < sum(map(len, constants)):
        return False
    return all(
        disjoint([shape], other)
        for group in groups
        for shape in group
        if not isinstance(shape, Constant)
        for other in groups
        if other is not group
    )


def disjoint(left: list[Shape], right: list[Shape], depth: int = 3) -> bool:
    """True only if no value can have a shape from both lists."""
    return all(_disjoint(a, b, depth) for a, b in product(left, right))


def _disjoint(a: Shape, b: Shape, depth: int) -> bool:
    budget.check()
    if json_type(a) != json_type(b):
        return True
    if isinstance(a, Constant) and isinstance(b, Constant):
        return bool(a.value != b.value)
    if not (depth and isinstance(a, Object) and isinstance(b, Object)):
        return False

    def values(shape: Object, key: str) -> list[Shape]:
        nodes = [shape.members[key]] if key in shape.members else [n for _, n in shape.others]
        return [option for node in nodes for option in node.shapes]

    keys = (
        key
        for key in a.required | b.required
        if all(key in each.members or not each.is_narrowed for each in (a, b))
    )
    return any(disjoint(values(a, key), values(b, key), depth - 1) for key in keys)
