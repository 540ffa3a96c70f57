"""Compiles a constraint in two halves, each once.

The first writes it in a backend's language, on the caller's side. The second loads that source into
the backend, wherever masks are needed.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from typedraft.decoding.checks import check_choice
from typedraft.decoding.errors import OutputValidationError, SchemaError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.cache import Cache
from typedraft.grammars.expr import Abilities, Expr, Rules
from typedraft.grammars.gbnf import ROOT, read_gbnf
from typedraft.grammars.lark import check_lark_ends
from typedraft.grammars.lengths import MAX_REPEATS, counted_repeats, finite_rules
from typedraft.grammars.marks import marked_language, read_marks
from typedraft.grammars.matcher import Backend, MatcherFactory, PrintedGrammar
from typedraft.grammars.pattern import Pattern, PatternError, parse_pattern
from typedraft.grammars.schema.document import MAX_BYTES, SchemaDocument
from typedraft.grammars.schema.prepare import prepare
from typedraft.grammars.schema.render import Layout, dumps
from typedraft.grammars.schema.shapes import Constant, Node
from typedraft.grammars.specs import (
    Choice,
    Grammar,
    JsonSchema,
    MarkedText,
    Regex,
    Spec,
    StructuralTags,
    ToolTurn,
)
from typedraft.grammars.spellings.grammar import OpenGrammar
from typedraft.grammars.spellings.slots import Opening, Slot
from typedraft.grammars.tags import read_tags, tags_grammar
from typedraft.grammars.tools.formats import FORMATS, Syntax
from typedraft.grammars.tools.syntaxes import renderer
from typedraft.grammars.tools.turns import parse_turn, turn_grammar
from typedraft.grammars.verbatim import VERBATIM, Passage

BACKENDS = {"llguidance": "LLGuidance", "xgrammar": "XGrammar", "outlines": "Outlines"}
CACHE_SIZE, CACHE_CHARS = 128, 4_000_000
PASSAGE_CACHE_SIZE = 8
"""Grammars that hold a request's text are kept apart, so that they push out no others."""
COMPILE_SECONDS = 20.0


@dataclass(frozen=True)
class Compiled:
    source: PrintedGrammar
    new_matcher: MatcherFactory
    parse: Callable[[str], Any]
    """Checks whole output against the original constraint, and returns its value."""
    checked_after: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Every possible output, if the constraint is a choice."""
    widened: "Callable[[], Compiled] | None" = None
    """Set if the masks leave out what the schema allows: keys that it does not name, and numbers
    with very many digits."""
    slots: frozenset[Slot] = frozenset()
    opened: Callable[[], OpenGrammar] | None = None
    """Set if there are slots."""

    @property
    def backend(self) -> str:
        return self.source.backend

    def accepts(self, text: str) -> bool:
        return (self.widened() if self.widened else self).can_write(text)

    def can_write(self, text: str) -> bool:
        matcher, data = self.new_matcher(), text.encode(errors="surrogatepass")
        tokens = matcher.vocabulary.encode(data)
        spelled = matcher.vocabulary.decode(tokens) == data
        return spelled and all(map(matcher.consume, tokens)) and matcher.is_accepting()


class Compiler:
    """Safe to call from many threads. A slow compile holds up no other.

    If `lazy`, a source is loaded only when a matcher is asked for here. That suits a server's front
    process, whose engine loads the source and reports any fault in it.
    """

    def __init__(self, vocabulary: Vocabulary, backend: str = "auto", *, lazy: bool = False):
        self.vocabulary, self._choice, self._lazy = vocabulary, backend, lazy
        self._backends: Cache[Backend] = Cache(len(BACKENDS))
        self._compiled: Cache[Compiled] = Cache(CACHE_SIZE, CACHE_CHARS)
        self._loaded: Cache[MatcherFactory] = Cache(CACHE_SIZE, CACHE_CHARS)
        self._with_passages: Cache[MatcherFactory] = Cache(PASSAGE_CACHE_SIZE, CACHE_CHARS)

    def compile(
        self,
        spec: Spec,
        layout: Layout = "line",
        *,
        wide: bool = False,
        after_space: bool = False,
    ) -> Compiled:
        """`after_space` is for a model whose first token begins with one."""
        options = (spec, layout, wide, after_space)
        return self._compiled.get(options, partial(self._compile, *options))

    def load(self, source: PrintedGrammar) -> MatcherFactory:
        def load() -> MatcherFactory:
            kind = _backend_class(source.backend)
            backend = self._backends.get(kind, lambda: kind(self.vocabulary))
            with _within_limits():
                return backend.load(source)

        is_for_one_prompt = source.has_verbatim or source.has_spellings
        return (self._with_passages if is_for_one_prompt else self._loaded).get(source, load)

    @staticmethod
    def for_passage(source: PrintedGrammar, passage: Passage) -> PrintedGrammar:
        """With its verbatim strings held to `passage`."""
        if not source.has_verbatim:
            return source
        from typedraft.grammars.backends.llguidance import LLGuidance

        return LLGuidance.with_text(source, passage.atoms)

    def _compile(self, spec: Spec, layout: Layout, wide: bool, after_space: bool) -> Compiled:
        with _within_limits():
            name = _preferred_backend(spec) if self._choice == "auto" else self._choice
            has_verbatim = _has_verbatim(spec)
        name = "llguidance" if has_verbatim else name
        backend = _backend_class(name)
        writer = _Writer(layout, backend.abilities, wide)
        with _within_limits():
            written = writer.write(spec)
            if isinstance(spec, Grammar) and spec.syntax == "lark":
                source = PrintedGrammar(name, "lark", spec.source, is_foreign=True)
            else:
                closed = dict.fromkeys(writer.openings.values(), e.NOTHING)
                rules = writer.whole(spec, written.start, after_space) | closed
                source = replace(backend.print(finite_rules(rules)), after_space=after_space)
        answer = spec.answer if isinstance(spec, ToolTurn) else spec
        source = replace(
            source,
            is_json=isinstance(answer, JsonSchema),
            masks_only=isinstance(spec, Choice | Grammar | MarkedText),
            may_be_ambiguous=isinstance(spec, Grammar),
            repeats=writer.repeats,
            has_verbatim=has_verbatim,
        )
        is_narrowed = not wide and (writer.narrowed or writer.openings)
        return Compiled(
            source,
            (lambda: self.load(source)()) if self._lazy else self.load(source),
            written.parse,
            tuple(writer.checked_after),
            written.options,
            partial(self.compile, spec, layout, wide=True) if is_narrowed else None,
            frozenset(opening.slot for opening in writer.openings),
            cache(partial(_opened, spec, layout, after_space)) if writer.openings else None,
        )


def _opened(spec: Spec, layout: Layout, after_space: bool) -> OpenGrammar:
    """Always for llguidance, the one backend that compiles fast enough for each request."""
    writer = _Writer(layout, _backend_class("llguidance").abilities, wide=False)
    with _within_limits():
        rules = writer.whole(spec, writer.write(spec).start, after_space)
    return OpenGrammar(rules, {name: opening for opening, name in writer.openings.items()})


def _backend_class(name: str) -> type[Backend]:
    check_choice("The grammar backend", name, BACKENDS)
    module = importlib.import_module(f"{__package__}.backends.{name}")
    backend: type[Backend] = getattr(module, BACKENDS[name])
    return backend


@contextlib.contextmanager
def _within_limits() -> Iterator[None]:
    too_slow = (
        f"The constraint takes too long to compile. The limit is {COMPILE_SECONDS:g} seconds."
    )
    try:
        with budget.time_limit(COMPILE_SECONDS, SchemaError(too_slow)):
            yield
    except RecursionError:
        raise SchemaError("The constraint is nested too deeply, or refers to itself.") from None
    except TimeoutError:
        raise SchemaError("A pattern backtracks on the schema's own keys or values.") from None
    except UnicodeEncodeError:
        raise SchemaError("The constraint holds a lone surrogate, which is not text.") from None


class _Written(NamedTuple):
    start: Expr
    parse: Callable[[str], Any]
    options: tuple[str, ...] = ()


class _Writer:
    """Writes a constraint, and those inside it, into one set of rules."""

    def __init__(self, layout: Layout, abilities: Abilities, wide: bool) -> None:
        self.layout, self.abilities, self.wide = layout, abilities, wide
        self.openings: dict[Opening, str] = {}
        self.rules: Rules = {}
        self.checked_after: list[str] = []
        self.narrowed = False
        self.repeats = 0

    def whole(self, spec: Spec, start: Expr, after_space: bool) -> Rules:
        if after_space:
            space = e.lexeme(e.Lit(" "))
            is_optional = isinstance(spec, ToolTurn)  # a call opens with none
            start = e.seq(e.optional(space) if is_optional else space, start)
        return {e.START: start, **self.rules}

    def write(self, spec: Spec) -> _Written:
        match spec:
            case Grammar():
                return self.grammar(spec)
            case JsonSchema(text):
                return self.json(SchemaDocument(text))
            case Regex(source):
                pattern = _pattern(source)
                language, is_exact = pattern.language(self.abilities.max_repeat, whole=True)
                self.checked_after += [] if is_exact else ["pattern"]
                self.repeats = max(self.repeats, counted_repeats(source))
                return _Written(e.lexeme(language), partial(_matching, pattern))
            case Choice(options):
                _check_size("".join(options))
                self.repeats = MAX_REPEATS
                return _Written(e.lexeme(e.alt(*map(e.Lit, options))), str, options)
            case StructuralTags(tags):
                documents = {tag.begin: SchemaDocument(tag.schema.text) for tag in tags}
                values = {begin: self.json(doc, begin).start for begin, doc in documents.items()}
                start = tags_grammar(spec, values, self.abilities, self.rules)
                return _Written(start, lambda text: read_tags(text, spec, documents))
            case ToolTurn():
                return self.turn(spec)
            case MarkedText(labels):
                return _Written(marked_language(labels), read_marks)

    def grammar(self, spec: Grammar) -> _Written:
        _check_size(spec.source)
        if not self.abilities.recursion:
            raise SchemaError(
                'This backend cannot follow a context-free grammar. Use grammar_backend="auto".'
            )
        self.repeats = counted_repeats(spec.source)
        if spec.syntax == "lark":
            check_lark_ends(spec.source)
            return _Written(e.EMPTY, str)
        self.rules |= read_gbnf(spec.source, for_lexer=self.abilities.lexer)
        return _Written(e.Ref(ROOT), str)

    def json(self, document: SchemaDocument, label: str = "", syntax: Syntax = "json") -> _Written:
        prepared = prepare(document, self.abilities, any_keys=self.wide)
        self.narrowed |= prepared.narrowed
        self.repeats = max(self.repeats, document.largest_count)
        self.checked_after += [label + place for place in prepared.checked_after]
        writing = renderer(syntax, self.layout, self.abilities, self.rules)
        writing.openings, writing.limits_digits = self.openings, not self.wide
        start = writing.run(prepared.root)
        return _Written(start, document.parse, _listed_outputs(prepared.root))

    def turn(self, spec: ToolTurn) -> _Written:
        tools: dict[str, _Written] = {}
        self.repeats = spec.max_calls
        for name, schema in spec.tools:
            try:
                tools[name] = self.json(
                    SchemaDocument(schema.text), name, FORMATS[spec.format].syntax
                )
            except SchemaError as error:
                raise SchemaError(f"In the parameters of {name}: {error}") from None
        answer = self.write(spec.answer) if spec.answer else None
        starts = {name: tool.start for name, tool in tools.items()}
        parsers = {name: tool.parse for name, tool in tools.items()}
        start = turn_grammar(
            spec, starts, answer.start if answer else None, self.abilities, self.rules
        )
        return _Written(
            start, partial(parse_turn, spec, tools=parsers, answer=answer.parse if answer else str)
        )


def _preferred_backend(spec: Spec) -> str:
    """Decided by the constraint alone, so that an answer never depends on the clock."""
    match spec:
        case Regex(source) if _is_small(_pattern(source).tree):
            return "outlines"
        case Grammar() if spec.syntax == "ebnf":
            return "xgrammar"
        case StructuralTags():
            return "xgrammar"
    return "llguidance"


def _has_verbatim(spec: Spec | None) -> bool:
    match spec:
        case JsonSchema(text):
            return f'"{VERBATIM}"' in text and SchemaDocument(text).has_verbatim
        case StructuralTags(tags):
            return any(_has_verbatim(tag.schema) for tag in tags)
        case ToolTurn(tools=tools, answer=answer):
            return _has_verbatim(answer) or any(_has_verbatim(schema) for _, schema in tools)
    return isinstance(spec, MarkedText)


def _is_small(tree: Expr) -> bool:
    """Whether the automaton is sure to have few states, with few tokens leaving each."""
    nodes = list(e.walk(tree))
    classes = [node.ranges for node in nodes if isinstance(node, e.Chars)]
    narrow = all(low > 0 and high < 128 for ranges in classes for low, high in ranges)
    shortest, longest = e.length_range(tree)
    # After a loop of unknown length, each further position can double the states.
    loops = any(isinstance(node, e.Repeat) and node.low != node.high for node in nodes)
    bounded = longest <= 12 if loops else longest <= 64 and shortest == longest
    return narrow and bounded and len(nodes) <= 64


def _listed_outputs(root: Node) -> tuple[str, ...]:
    values = [shape.value for shape in root.shapes if isinstance(shape, Constant)]
    if len(values) < len(root.shapes) or any(isinstance(v, list | dict) for v in values):
        return ()
    return tuple(dict.fromkeys(map(dumps, values)))


def _check_size(source: str) -> None:
    if len(source) > MAX_BYTES:
        raise SchemaError(
            f"The constraint has {len(source):,} characters; the limit is {MAX_BYTES:,}."
        )


def _pattern(source: str) -> Pattern:
    _check_size(source)
    try:
        return parse_pattern(source)
    except PatternError as error:
        raise SchemaError(f"{source!r:.200} is no valid pattern: {error}.") from None


def _matching(pattern: Pattern, text: str) -> str:
    try:
        if pattern.matches(text, whole=True):
            return text
    except TimeoutError:
        raise OutputValidationError(f"{pattern.source!r} backtracks on the output.") from None
    raise OutputValidationError(f"The output does not match {pattern.source!r}.")
