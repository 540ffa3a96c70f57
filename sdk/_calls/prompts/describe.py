"""Tells the model what the output must look like. Masks enforce the form, but not the meaning.

The wording was chosen by measurement: see "Describing the schema" in docs/accuracy.md.
"""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from typedraft.grammars.schema.decimals import decimality
from typedraft.grammars.schema.keywords import CHECKED_AFTER, PATTERN_FLAGS
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.seen import SEEN
from typedraft.grammars.specs import Choice, Grammar, JsonSchema, Regex, Spec, StructuralTags
from typedraft.grammars.spellings.found import Kind
from typedraft.grammars.verbatim import VERBATIM

MAX_SHOWN_OPTIONS = 1000
"""More would crowd the text out of the context, so they are left to the masks."""
NOISE = {"title", "required", "$schema", "$id", CHECKED_AFTER, PATTERN_FLAGS, SEEN}
ENFORCED = [("additionalProperties", False), ("format", VERBATIM)]
NAMED = {"properties", "patternProperties", "$defs", "definitions"}
FORMATS_IN_WORDS = {
    "date": "As YYYY-MM-DD",
    "time": "As HH:MM:SS",
    "date-time": "As YYYY-MM-DDTHH:MM:SS",
    "duration": "As in ISO 8601",
    "uri": "It begins with its scheme, as https:// is one",
}
KINDS_IN_WORDS = {
    "date": "A date",
    "time": "A time",
    "date-time": "A date and time",
    "duration": "A length of time",
    "integer": "A whole number",
    "number": "A number",
}
COPIED = "{}, copied from the text"
DATA = {"enum", "const", "default", "examples"}


class SchemaDescription(NamedTuple):
    instruction: str
    lead: str = ""
    """Text that opens the model's turn, before the value."""


@lru_cache(maxsize=32)
def describe(spec: Spec, copied: frozenset[Kind] = frozenset()) -> SchemaDescription:
    """Values of the `copied` kinds are asked for as strings, in the text's own spelling. A small
    model copies those well, where it would make 66 of 66,037, and 2023 of 15-06-18."""
    match spec:
        case JsonSchema(text):
            return _describe_json(json.loads(text), copied)
        case Regex(pattern):
            return SchemaDescription(f"Answer with only text that matches this regex: {pattern}")
        case Choice(options) if len(options) > MAX_SHOWN_OPTIONS:
            return SchemaDescription(
                f"Answer with only one label, such as: {', '.join(options[:3])}"
            )
        case Choice(options):
            return SchemaDescription(f"Answer with only one of these: {', '.join(options)}")
        case Grammar(source):
            return SchemaDescription(
                f"Answer with only text that follows this grammar:\n{source.strip()}"
            )
        case StructuralTags(tags):
            schemas = (_shown(json.loads(tag.schema.text)) for tag in tags)
            forms = (
                f"{t.begin}JSON{t.end}, where JSON is {s}"
                for t, s in zip(tags, schemas, strict=True)
            )
            return SchemaDescription("\n".join(["Your answer may include these tags:", *forms]))
    raise AssertionError(spec)


def _describe_json(schema: Any, copied: frozenset[Kind]) -> SchemaDescription:
    shown = _shown(schema)
    slim = json.loads(shown)
    kinds = slim.get("type", []) if isinstance(slim, dict) else []
    kinds = {kinds} if isinstance(kinds, str) else {*kinds} - {"null"}
    if kinds and kinds <= {"integer", "number"}:
        # A model never opens its turn with a bare number, so the first digit would be noise.
        what = "a number" if "number" in kinds else "an integer"
        rules = f" It follows this schema: {shown}" if len(slim) > 1 else ""
        return SchemaDescription(f"Answer with only {what}, and no other words.{rules}", "Answer: ")
    return SchemaDescription(f"Answer in JSON that follows this schema:\n{_shown(schema, copied)}")


def _described(schema: dict[str, Any], words: str) -> dict[str, Any]:
    own = str(schema.get("description", "")).rstrip(". ")
    return schema | {"description": f"{own}. {words}" if own else words}


def _shown(schema: Any, copied: frozenset[Kind] = frozenset()) -> str:
    """The schema without what only distracts, and without definitions that nothing uses then."""
    definitions = schema.get("$defs") if isinstance(schema, dict) else None
    definitions = definitions if isinstance(definitions, dict) else {}
    slim = _slim(schema, {f"#/$defs/{name}": body for name, body in definitions.items()}, copied)
    if definitions:
        used = set(re.findall(r'/([^/"]+)', dumps(slim)))
        slim["$defs"] = {name: body for name, body in slim["$defs"].items() if name in used}
    return dumps(slim)


def _slim(schema: Any, definitions: dict[str, Any], copied: frozenset[Kind]) -> Any:
    if isinstance(schema, list):
        return [_slim(item, definitions, copied) for item in schema]
    if not isinstance(schema, dict):
        return schema
    slim: dict[str, Any] = {}
    plain = _plain_if_nullable(_plain_if_decimal(schema), definitions)
    for key, value in _in_words(plain, copied).items():
        if key in NAMED and isinstance(value, dict):
            slim[key] = {name: _slim(inner, definitions, copied) for name, inner in value.items()}
        elif key == "enum" and isinstance(value, list) and len(value) > MAX_SHOWN_OPTIONS:
            slim["examples"] = value[:3]
        elif key not in NOISE and (key, value) not in ENFORCED:
            slim[key] = value if key in DATA else _slim(value, definitions, copied)
    return slim


def _in_words(schema: dict[str, Any], copied: frozenset[Kind]) -> dict[str, Any]:
    """A model knows "YYYY-MM-DD" far better than a format's name, or a pattern of 200 signs."""
    match schema.get("type"):
        case ("integer" | "number" as kind) | ["null", "integer" | "number" as kind]:
            if "number" not in copied or schema.keys() & {"enum", "const"}:
                return schema
            string = "string" if schema["type"] == kind else ["null", "string"]
            words = COPIED.format(KINDS_IN_WORDS[kind])
            return _described(schema | {"type": string}, words)
    # A Python type's pattern has the name of its format as a comment.
    if (name := str(schema.get("format", schema.get("$comment")))) not in FORMATS_IN_WORDS:
        return schema
    hidden = ["pattern", "not", "$comment"] * ("format" not in schema) + ["format"] * (
        name in copied
    )
    words = COPIED.format(KINDS_IN_WORDS[name]) if name in copied else FORMATS_IN_WORDS[name]
    return _described({key: rule for key, rule in schema.items() if key not in hidden}, words)


def _plain_if_decimal(schema: dict[str, Any]) -> dict[str, Any]:
    """To the model, it is a number."""
    if decimality(schema.get("anyOf", [])) != "yes":
        return schema
    number, _, *null = schema["anyOf"]
    rest = {key: value for key, value in schema.items() if key != "anyOf"}
    return ({"anyOf": [number, *null]} if null else number) | rest


def _plain_if_nullable(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Null goes first, and an optional field's choices are left to the masks: a small model that
    sees them picks one even where the text says nothing."""
    match schema:
        case {"anyOf": [dict(inner), {"type": "null"}], **rest}:
            target = definitions.get(str(inner.get("$ref")))
            listed = target if isinstance(target, dict) and "enum" in target else inner
            notes = [
                str(x["description"]).rstrip(". ") for x in (rest, listed) if "description" in x
            ]
            schema = listed | rest | ({"description": ". ".join(notes)} if len(notes) > 1 else {})
            if not isinstance(kind := schema.pop("type", None), str):
                return {"anyOf": [{"type": "null"}, inner], **rest}
        case {"enum": list(values)} if None in values:
            schema, kind = {k: v for k, v in schema.items() if k != "type"}, "string"
            if not all(isinstance(value, str | None) for value in values):
                return schema
        case _:
            return schema
    return {"type": ["null", kind], **{k: v for k, v in schema.items() if k != "enum"}}
