"""The JSON Schema of a Python type, made to say what pydantic will really accept."""

import re
from decimal import Decimal
from itertools import pairwise
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from typedraft.decoding.errors import OutputValidationError, SchemaError
from typedraft.grammars.json_text import json_tokens, pointer_step
from typedraft.grammars.schema.formats import CLOCK, DATE, OFFSET

DECIMAL = r"^-?(0|[1-9]\d*)(\.\d+)?$"
FRACTION = re.compile(r"-?\d+\.\d+([eE][+-]?\d+)?")
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


class _Generator(GenerateJsonSchema):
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


def adapt(python_type: Any) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(python_type)
        return adapter, adapter.json_schema(schema_generator=_Generator)
    except (PydanticUserError, PydanticUndefinedAnnotation, TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise SchemaError(
            f"{python_type!r} is neither a JSON Schema nor a type with a JSON form: {reason}"
        ) from error


def validated(adapter: TypeAdapter[Any], text: str) -> Any:
    try:
        return adapter.validate_json(_keep_digits(adapter, text))
    except ValidationError as error:
        problems = [
            f"{''.join(map(pointer_step, found['loc'])) or 'the top level'}: {found['msg']}"
            for found in error.errors()[:5]
        ]
        raise OutputValidationError(
            f"The output is invalid at {'; at '.join(problems)}."
        ) from error


def _keep_digits(adapter: TypeAdapter[Any], text: str) -> str:
    """pydantic reads a Decimal by way of a float, so numbers that this would round get quotes."""
    rounded = [
        token
        for token in json_tokens(text)
        if FRACTION.fullmatch(token[0]) and Decimal(token[0]) != Decimal(repr(float(token[0])))
    ]
    if not rounded or "'type': 'decimal'" not in repr(adapter.core_schema):
        return text
    cuts = [0, *(edge for token in rounded for edge in token.span()), len(text)]
    return '"'.join(text[start:end] for start, end in pairwise(cuts))
