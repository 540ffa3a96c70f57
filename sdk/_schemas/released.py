"""A Python type's JSON Schema as version 1 of the bulk checkpoint digests it.

Users' checkpoints depend on every detail, so this never changes. Corrections go in python_types.py.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from typedraft.grammars.schema.formats import CLOCK, DATE, OFFSET

DECIMAL = r"^-?(0|[1-9]\d*)(\.\d+)?$"
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


class ReleasedGenerator(GenerateJsonSchema):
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
