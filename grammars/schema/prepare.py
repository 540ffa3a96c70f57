"""Reduces a schema to shapes: exactly where the backend allows, and otherwise only ever wider.

Each keyword that the shapes do not enforce is recorded, so that nothing is dropped in silence. The
one narrowing is that an object with `properties`, and no word on other keys, has only named ones.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from typedraft.decoding.errors import SchemaError
from typedraft.grammars import budget
from typedraft.grammars.expr import Abilities
from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema import shapes
from typedraft.grammars.schema.branches import MAX_COMBINATIONS, TYPES, Fork, Item, Unfolder
from typedraft.grammars.schema.decimals import decimal_shapes, decimality
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.schema.keywords import CHECKED_AFTER
from typedraft.grammars.schema.scalars import Scalars, having
from typedraft.grammars.schema.shapes import Array, Constant, Node, Number, Object, Shape, Text
from typedraft.grammars.schema.validation import identity

MAX_STEPS = 400_000
FREE_FORM_DEPTH = 1
"""Levels of containers in a value with no schema, for a backend that cannot recurse."""
MAX_MERGED_BRANCHES = 8
"""Of an `anyOf` whose branches may borrow each other's keys."""
WORDS_ON_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
NEVER_MASKED = {
    "array": ("contains", "unevaluatedItems"),
    "object": ("unevaluatedProperties",),
    "any": ("$dynamicRef", "$recursiveRef"),
}


class UnsatisfiableError(SchemaError):
    pass


@dataclass(frozen=True)
class Prepared:
    root: Node
    checked_after: list[str]
    narrowed: bool
    """Whether an object leaves out keys that the schema allows but does not name."""


def prepare(document: SchemaDocument, abilities: Abilities, *, any_keys: bool) -> Prepared:
    return _Preparer(document, abilities, any_keys).run()


class _Preparer:
    def __init__(self, document: SchemaDocument, abilities: Abilities, any_keys: bool) -> None:
        self.document, self.abilities, self.any_keys = document, abilities, any_keys
        self.narrowed = False
        self.relaxed: set[str] = set()
        self.unfolder = Unfolder(document, self.relaxed.add)
        self.scalars = Scalars(document, abilities, self.relaxed.add)
        self.nodes: dict[object, Node] = {}
        self.todo: deque[tuple[Node, list[Item]]] = deque()
        self.later: list[Callable[[], None]] = []  # decisions that need every node's shapes
        self.steps = 0

    def run(self) -> Prepared:
        root = self.node([self.document.root])
        while self.todo:
            node, items = self.todo.popleft()
            node.shapes = self.alternatives(items, (), 1)
        causes = shapes.prune(self.nodes.values())
        if not root.shapes and self.narrowed:  # only keys that it does not name may be left
            return prepare(self.document, self.abilities, any_keys=True)
        if not root.shapes:
            culprit, seen = root, set()
            while culprit not in seen:
                seen.add(culprit)
                culprit = causes.get(culprit, culprit)
            raise UnsatisfiableError(
                f"No value satisfies {culprit.place}, so none satisfies the schema."
            )
        for decide in self.later:
            decide()
        return Prepared(root, sorted(self.relaxed), self.narrowed)

    def node(self, parts: list[Part]) -> Node:
        """The node for values that satisfy all of `parts`. Its shapes are filled in later."""
        self.count_step()
        items = [i for i in self.unfolder.flatten(parts) if getattr(i, "schema", None) is not True]
        if not items:
            return self.free_form(FREE_FORM_DEPTH)
        if any(isinstance(item, Part) and item.schema is False for item in items):
            return Node(parts[0].place)
        if (key := tuple(items)) not in self.nodes:
            self.nodes[key] = Node(parts[0].place)
            self.todo.append((self.nodes[key], items))
        return self.nodes[key]

    def free_form(self, depth: int) -> Node:
        if depth not in self.nodes:
            node = self.nodes[depth] = Node("#")
            number = self.scalars.number([], integer=False)
            assert number
            node.shapes = [Text(), number, *map(Constant, (True, False, None))]
            if depth:
                inner = node if self.abilities.recursion else self.free_form(depth - 1)
                node.shapes += [Object({}, set(), [(Text(), inner)]), Array([], inner)]
        return self.nodes[depth]

    def count_step(self) -> None:
        budget.check()
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise SchemaError(
                f"The schema unfolds into more than {MAX_STEPS:,} parts. Simplify its combinators."
            )

    def alternatives(self, items: list[Item], taken: tuple[Fork, ...], width: int) -> list[Shape]:
        self.count_step()
        fork = next((i for i in items if isinstance(i, Fork) and i not in taken), None)
        if fork is None:
            parts = [item for item in items if isinstance(item, Part)]
            return [*self.shapes(parts, [*taken])]
        taken += (fork,)
        if width > 1 and width * len(fork.branches) > max(width, MAX_COMBINATIONS):
            self.relaxed.add(fork.place)
            return self.alternatives(items, taken, width)
        groups = [
            self.alternatives(
                self.unfolder.branch(items, fork, b), taken, width * len(fork.branches)
            )
            for b in fork.branches
        ]
        match decimality([part.schema for branch in fork.branches for part in branch]), groups:
            case "yes" | "maybe" as how, [[Number() as number], [Text() as text], *others]:
                if how == "yes" or not (text.like or text.unlike):
                    groups = [decimal_shapes(number, how), *others]
        if fork.exclusive:
            self.later.append(lambda: self.check_exclusive(fork, groups))
        return [shape for group in groups for shape in group]

    def check_exclusive(self, fork: Fork, groups: list[list[Shape]]) -> None:
        if not shapes.exclusive(groups):
            self.relaxed.add(fork.place)

    def shapes(self, parts: list[Part], forks: list[Fork]) -> Iterator[Shape]:
        if any(part.schema is False for part in parts):
            return
        parts = [part for part in parts if part.schema is not True]
        self.relax_all(parts, "any")
        self.relaxed.update(
            p.at(rule) for p, rules in having(parts, CHECKED_AFTER) for rule in rules
        )
        listed = [[v] for _, v in having(parts, "const")] + [v for _, v in having(parts, "enum")]
        types, integer = set(TYPES), False
        for _, value in having(parts, "type"):
            names = {value} if isinstance(value, str) else set(value)
            integer |= "integer" in names and "number" not in names
            types &= {"number" if name == "integer" else name for name in names}
        if listed or types & {"boolean", "null"}:
            yield from self.constants(parts, listed or [[True, False, None]])
        if listed:
            return
        for part, negated in having(parts, "not"):
            if "pattern" in negated:  # only strings can fail to match
                types &= {"string"}
                continue
            excluded = negated["enum"] if "enum" in negated else [negated["const"]]
            if (types - {"string"}) & {shapes.json_type(Constant(v)) for v in excluded}:
                self.relaxed.add(part.place)
        built = (
            self.scalars.text(parts) if "string" in types else None,
            self.scalars.number(parts, integer) if "number" in types else None,
            self.array(parts) if "array" in types else None,
            self.object(parts, forks) if "object" in types else None,
        )
        yield from filter(None, built)

    def constants(self, parts: list[Part], listed: list[list[Any]]) -> Iterator[Constant]:
        """Where the values can be listed, the validator picks them, so every keyword is exact."""
        self.steps += len(listed[0]) // 4
        unused = set.intersection(*({*map(identity, values)} for values in listed))
        rules = [
            replace(p, schema={k: v for k, v in p.schema.items() if k != "enum"}) for p in parts
        ]
        for constant in map(Constant, listed[0]):
            if constant.identity in unused:
                unused.remove(constant.identity)
                if all(self.document.admits(rule, constant.value) for rule in rules):
                    yield constant

    def relax_all(self, parts: list[Part], kind: str) -> None:
        for keyword in NEVER_MASKED[kind]:
            self.relaxed.update(part.at(keyword) for part, _ in having(parts, keyword))

    def array(self, parts: list[Part]) -> Array | None:
        self.relax_all(parts, "array")
        layouts: list[tuple[list[Part], list[Part]]] = []
        for part in parts:
            old_tuple = isinstance(part.schema.get("items"), list)
            first, rest = ("items", "additionalItems") if old_tuple else ("prefixItems", "items")
            count = len(part.schema.get(first, ()))
            prefix = [self.document.child(part, first, index) for index in range(count)]
            layouts.append((prefix, self.children([part], rest)))
        low, high = self.scalars.counts(parts, "Items")
        if high is not None and low > high:
            return None
        nodes = [
            self.node([p for prefix, rest in layouts for p in prefix[index : index + 1] or rest])
            for index in range(max((len(prefix) for prefix, _ in layouts), default=0) + 1)
        ]
        array = Array(nodes[:-1], nodes[-1], low, high)
        if unique := [part.at("uniqueItems") for part, on in having(parts, "uniqueItems") if on]:
            self.later.append(lambda: self.make_distinct(array, unique))
        return array

    def make_distinct(self, array: Array, places: list[str]) -> None:
        options = array.rest.shapes
        count = len({shape.identity for shape in options if isinstance(shape, Constant)})
        listable = count == len(options) and max(array.low, 1) <= count
        if listable and count <= self.abilities.max_distinct and not array.prefix:
            array.distinct = True
        elif array.high is None or array.high > 1:
            self.relaxed.update(places)

    def object(self, parts: list[Part], forks: list[Fork]) -> Object | None:
        self.relax_all(parts, "object")
        # A key that only a condition mentions takes its place after those that are declared.
        ordered = sorted(parts, key=lambda part: part.derived)
        required = [key for _, keys in having(ordered, "required") for key in keys]
        keys = [key for _, declared in having(ordered, "properties") for key in declared]
        low, high = self.scalars.counts(parts, "Properties")
        named_only = not self.any_keys and _names_its_keys(parts, low)
        borrowed = self.borrowed_keys(parts, forks) if named_only else []
        names = self.children(parts, "propertyNames")
        members = {
            key: self.member(parts, key)
            if all(self.document.admits(name, key) for name in names)
            else Node(names[0].place)
            for key in dict.fromkeys(keys + required + borrowed)
        }
        shape = Object(members, set(required), [*self.others(parts, list(members), named_only)])
        shape.is_narrowed = named_only and not any(having(parts, "additionalProperties"))

        fixed = len(shape.required)
        if high is not None and max(low, fixed) > high:
            return None
        all_required = fixed == len(members)
        shape.nonempty = low > 0
        shape.low = max(0, low - len(members))
        shape.high = None if high is None else high - fixed
        # The count is not kept across optional members, and other keys might repeat.
        if low > max(fixed, 1) and not (all_required and low == fixed + 1):
            self.relaxed.update(p.at("minProperties") for p, _ in having(parts, "minProperties"))
        if high is not None and not all_required and (shape.others or len(members) > high):
            self.relaxed.update(p.at("maxProperties") for p, _ in having(parts, "maxProperties"))
        return shape

    def borrowed_keys(self, parts: list[Part], forks: list[Fork]) -> list[str]:
        """Those that other branches name, where a value may fit several or none was chosen."""
        if any(having(parts, "additionalProperties")):
            return []
        shared = [
            fork
            for fork in forks
            if fork.place in self.relaxed
            or not (fork.exclusive or len(fork.branches) > MAX_MERGED_BRANCHES)
        ]
        return [key for fork in shared for key in self.unfolder.keys_in(fork)]

    def member(self, parts: list[Part], key: str) -> Node:
        found: list[Part] = []
        for part in parts:
            patterns = part.schema.get("patternProperties", ())
            paths = [("properties", key)] if key in part.schema.get("properties", ()) else []
            paths += [("patternProperties", p) for p in patterns if parse_pattern(p).matches(key)]
            own = [self.document.child(part, *path) for path in paths]
            found += own or self.children([part], "additionalProperties")
        return self.node(found)

    def others(
        self, parts: list[Part], declared: list[str], named_only: bool
    ) -> Iterator[tuple[Text, Node]]:
        """Undeclared keys: those of each pattern, then the rest."""
        patterns = [(part, p) for part, found in having(parts, "patternProperties") for p in found]
        unpatterned = [part for part in parts if not part.schema.get("patternProperties")]
        if len(patterns) > 1:  # a key may match several, and is held to one
            for part, _ in patterns:
                self.relaxed.add(part.at("patternProperties"))
                if any(other is not part for other, _ in patterns):
                    self.relaxed.update(
                        c.place for c in self.children([part], "additionalProperties")
                    )
        names = self.key_rules(parts)
        declared_at = tuple(part.at("properties") for part, _ in having(parts, "properties"))
        for like in [*([pattern] for pattern in patterns), []]:
            values = [self.document.child(part, "patternProperties", p) for part, p in like]
            values += self.children(unpatterned if like else parts, "additionalProperties")
            unlike = [] if like else patterns
            if any(value.schema is False for value in values):
                continue
            if named_only and not like:
                self.narrowed = True
            elif key := self.scalars.key(names, like, unlike, declared, declared_at):
                yield key, self.node(values)

    def key_rules(self, parts: list[Part]) -> list[Part]:
        rules = []
        for name in self.children(parts, "propertyNames"):
            for item in self.unfolder.flatten([name]):
                if isinstance(item, Fork):
                    self.relaxed.add(item.place)
                else:
                    rules.append(item)
        return rules

    def children(self, parts: list[Part], keyword: str) -> list[Part]:
        return [self.document.child(part, keyword) for part, _ in having(parts, keyword)]


def _names_its_keys(parts: list[Part], fewest: int) -> bool:
    """A small model that may write any key writes junk, or the schema itself."""
    if any(word is not False for key in WORDS_ON_OTHER_KEYS for _, word in having(parts, key)):
        return False
    declared = [found for part, found in having(parts, "properties") if not part.derived]
    keys = {key for found in declared for key in found}
    barred = {
        key for _, found in having(parts, "properties") for key in found if found[key] is False
    }
    return len(keys - barred) >= max(fewest, 1)
