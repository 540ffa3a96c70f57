"""What it takes to read the files that earlier releases stored. Nothing else builds on this."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from typedraft._schemas.declared import DeclaredSchema, read_schema
from typedraft._schemas.python_types import adapt
from typedraft.grammars.schema.formats import CLOCK, DATE, OFFSET
from typedraft.grammars.specs import JsonSchema, Spec, StructuralTags

DEFAULT_MODEL_KEY = "default model"
UNNAMED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
"""The default of the releases whose checkpoints do not name their model."""
DECIMAL = r"^-?(0|[1-9]\d*)(\.\d+)?$"
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def stored_header(path: Path) -> dict[str, Any]:
    """Of a job's checkpoint. It is empty if there is none that can be read."""
    try:
        with path.expanduser().open("rb") as lines:
            header = json.loads(lines.readline())
    except (OSError, ValueError):
        return {}
    return header if isinstance(header, dict) else {}


def default_model_of(checkpoint: Path) -> str | None:
    """The default model when that job began, if it has."""
    header = stored_header(checkpoint)
    return str(header.get(DEFAULT_MODEL_KEY, UNNAMED_MODEL)) if "model" in header else None


def precision_mark(stored: object, precision: object, digest: Callable[[object], str]) -> object:
    """What a job's header has for that precision. Earlier ones have a digest of it and of a
    threshold with four decimals, which another test has chosen."""
    marks = (digest([precision, step / 10_000]) for step in range(10_001))
    return stored if any(stored == mark for mark in marks) else precision


def is_read_anew(document: Path, checkpoint: Path) -> bool:
    """Whether a document's text may differ from that in a job only because its reader does."""
    is_earlier = DEFAULT_MODEL_KEY not in stored_header(checkpoint)
    return is_earlier and document.suffix.lower() not in (".txt", ".md")


def digested_spec(source: DeclaredSchema) -> Spec:
    """A constraint as a checkpoint's digest covers it."""
    if isinstance(given := source.given, StructuralTags):
        tags = [replace(tag, schema=digested_spec(read_schema(tag.schema))) for tag in given.tags]
        return StructuralTags(tags, given.triggers)
    if not isinstance(source.spec, JsonSchema):
        return source.spec
    schema = adapt(given, _DigestedSchema)[1] if source.adapters else given
    return JsonSchema(json.dumps(schema, ensure_ascii=False))


class _DigestedSchema(GenerateJsonSchema):
    """Checkpoints depend on every detail of this, so it never changes."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        if "patternProperties" in result:
            result.setdefault("additionalProperties", False)
        if schema.get("keys_schema", {}).get("type") == "int":
            result["propertyNames"] = {"pattern": r"^(0|-?[1-9]\d*)$"}
        return result

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        # pydantic's own varies by version, and may admit any string.
        generated = super().decimal_schema(schema)
        number = next(s for s in generated.get("anyOf", [generated]) if s["type"] == "number")
        if schema.get("decimal_places"):
            number.setdefault("multipleOf", 10.0 ** -schema["decimal_places"])
        if BOUNDS & number.keys():
            return dict(number)
        return {"anyOf": [number, {"type": "string", "pattern": DECIMAL}]}

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_clock(schema, f"{DATE}T", "date and time, as 2031-12-31T23:59:00")

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_clock(schema, "", "time, as 23:59:00")


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    """pydantic would drop unknown keys in silence, so the model may write none."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
        # The tag of a union's member must be written, even if it has a default.
        if tags := [key for key, value in schema["properties"].items() if "const" in value]:
            schema["required"] = [*dict.fromkeys([*schema.get("required", ()), *tags])]
    return schema


def _with_clock(schema: Any, date: str, description: str) -> JsonSchemaValue:
    """JSON Schema's formats demand an offset, which the model would have to invent."""
    constraint = schema.get("tz_constraint")
    offset = "" if constraint == "naive" else OFFSET + ("?" if constraint is None else "")
    return {"type": "string", "pattern": f"^{date}{CLOCK}{offset}$", "$comment": description}
