"""The JSON Schema of a Python type, made to say what pydantic will really accept."""

import contextlib
import json
import re
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticSerializationError

from typedraft._schemas.aliases import with_real_names
from typedraft.decoding.errors import SchemaError
from typedraft.grammars.schema.decimals import DECIMAL, decimality
from typedraft.grammars.schema.formats import CLOCK, DATE, FORMATS, OFFSET
from typedraft.grammars.schema.keywords import CHECKED_AFTER, PATTERN_FLAGS, malformed, subschemas
from typedraft.grammars.verbatim import VERBATIM

BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
FLAG_LETTERS = {
    re.IGNORECASE: "i",
    re.DOTALL: "s",
    re.MULTILINE: "m",
    re.VERBOSE: "x",
    re.ASCII: "a",
}
DIFFERS_FROM_ECMA = re.compile(r"\\[wWdDsSbB]|(?<!\\)\.|\[\^?\]|\[:")
HARMLESS_FORMATS = {*FORMATS, VERBATIM, "password", "path", "binary"}
UNMASKED_RULES = {
    **dict.fromkeys(("date", "time", "datetime", "timedelta"), (*BOUNDS, "now_op")),
    "url": ("host_required",),
    "decimal": ("max_digits",),
}
"""By the type of a core schema."""
KEY_PATTERNS = {
    "int": r"^(0|-?[1-9]\d*)$",
    "float": DECIMAL,
    "decimal": DECIMAL,
    "bool": "^(true|false)$",
}
TIMEDELTA = r"^-?P(\d+Y)?(\d+M)?(\d+W)?(\d+D)?(T(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?$"


class _Generator(GenerateJsonSchema):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._with_validators: set[str] = set()
        """The titles of the records that may refuse a value of their own shape."""

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        _tidy(generated := super().generate(schema, mode))
        return generated

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        generated = _with_unmasked_rules(super().generate_inner(schema), schema)
        if "ref" in schema and re.search(r"'type': 'function-|'post_init'", repr(schema)):
            with contextlib.suppress(RuntimeError):
                self._with_validators.add(self.resolve_ref_schema(generated).get("title", ""))
        return generated

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """pydantic's own varies by version, and may admit any string."""
        generated = super().decimal_schema(schema)
        number = next(s for s in generated.get("anyOf", [generated]) if s["type"] == "number")
        if schema.get("decimal_places"):
            number.setdefault("multipleOf", 10.0 ** -schema["decimal_places"])
        return {"anyOf": [number, {"type": "string", "pattern": DECIMAL}]}

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_clock(schema, f"{DATE}T", "date-time")

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_clock(schema, "", "time")

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        """pydantic's URL types come here without passing `generate_inner`."""
        return _with_schemes(_with_unmasked_rules(super().url_schema(schema), schema), schema)

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_schemes(super().multi_host_url_schema(schema), schema)

    def enum_schema(self, schema: Any) -> JsonSchemaValue:
        """The values of `auto()` say nothing without their names."""
        generated = super().enum_schema(schema)
        if not all(isinstance(member.value, str) for member in schema["members"]):
            named = zip(schema["members"], generated.get("enum", ()), strict=False)
            legend = ", ".join(f"{each.name.lower()} = {json.dumps(x)}" for each, x in named)
            own = generated.get("description", "").rstrip(". ")
            generated["description"] = f"{own}. {legend}".removeprefix(". ")
        return generated

    def _named_required_fields_schema(self, named_required_fields: Any) -> JsonSchemaValue:
        # pydantic has no public hook that sees an object's fields together.
        generated = super()._named_required_fields_schema(named_required_fields)
        config = self._config
        by_name = bool(config.validate_by_name or config.populate_by_name)
        return with_real_names(
            generated,
            {
                self._get_alias_name(field, name): (name, field)
                for name, _, field in named_required_fields
            },
            by_alias=config.validate_by_alias,
            by_name=by_name,
        )

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().str_schema(schema)
        if pattern := schema.get("pattern"):
            engine = schema.get("regex_engine", self._config.regex_engine)
            if isinstance(pattern, re.Pattern):
                letters = [letter for flag, letter in FLAG_LETTERS.items() if pattern.flags & flag]
                generated[PATTERN_FLAGS] = "".join(["u", *letters])
            elif DIFFERS_FROM_ECMA.search(pattern):
                generated[PATTERN_FLAGS] = "u" if engine == "python-re" else "r"
        return generated

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        generated, keys = super().dict_schema(schema), schema.get("keys_schema", {})
        if "patternProperties" in generated:
            generated.setdefault("additionalProperties", False)
        if not keys:
            return generated
        described = self.resolve_ref_schema(self.generate_inner(keys))
        if "patternProperties" in generated:
            names = generated.get("propertyNames", {})
            if flags := names.pop(PATTERN_FLAGS, described.get(PATTERN_FLAGS)):
                generated[PATTERN_FLAGS] = flags
        elif listed := described.get("enum") or ("const" in described and [described["const"]]):
            spelled = [value if isinstance(value, str) else json.dumps(value) for value in listed]
            generated["propertyNames"] = {"enum": spelled}
        elif keys["type"] in KEY_PATTERNS:
            generated["propertyNames"] = {"pattern": KEY_PATTERNS[keys["type"]]}
        if keys.keys() & BOUNDS:
            generated[CHECKED_AFTER] = ["propertyNames"]
        return generated

    def union_schema(self, schema: Any) -> JsonSchemaValue:
        """pydantic gives a value to the first member that it fits."""
        generated, records = super().union_schema(schema), dict[str, str]()
        if decimality(members := generated.get("anyOf", [])) == "maybe":
            members[:2] = members[1::-1]  # `float | str` is no Decimal
        for member in members:
            with contextlib.suppress(RuntimeError):  # it refers to itself, and is not yet whole
                record = self.resolve_ref_schema(member)
                if "properties" not in record:
                    continue
                name, shape = record.get("title", "a member"), json.dumps(_without_notes(record))
                if shape in records:
                    raise SchemaError(
                        f"In a union, {name} has the same fields as {records[shape]}, so {name} "
                        f'could never come back. Give each a tag, as in kind: Literal["{name}"].'
                    )
                if name not in self._with_validators:
                    records[shape] = name
        return generated

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().tagged_union_schema(schema)
        if callable(schema["discriminator"]):  # it picks a member, however many would fit
            generated["anyOf"] = generated.pop("oneOf")
        return generated

    def timedelta_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().timedelta_schema(schema)
        if generated.pop("format", None):  # JSON Schema's has no sign and no fraction
            generated |= {
                "pattern": TIMEDELTA,
                "not": {"pattern": "[PT]$"},
                "$comment": "duration",
            }
        return generated


def _without_notes(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(_without_notes, schema)]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_notes(value)
        for key, value in sorted(schema.items())
        if not (key in ("title", "description") and isinstance(value, str))
    }


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    """pydantic would drop unknown keys in silence, so the model may write none."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
        # The tag of a union's member must be written, even if it has a default.
        if tags := [key for key, value in schema["properties"].items() if "const" in value]:
            schema["required"] = [*dict.fromkeys([*schema.get("required", ()), *tags])]
    return schema


def _with_clock(schema: Any, date: str, format_name: str) -> JsonSchemaValue:
    """JSON Schema's formats demand an offset, which the model would have to invent. So the format
    is a pattern, with its name as the comment."""
    constraint = schema.get("tz_constraint")
    offset = "" if constraint == "naive" else OFFSET + ("?" if constraint is None else "")
    return {"type": "string", "pattern": f"^{date}{CLOCK}{offset}$", "$comment": format_name}


def _with_schemes(generated: JsonSchemaValue, schema: Any) -> JsonSchemaValue:
    """Otherwise a model's "www.example.org" passes for the start of a scheme."""
    schemes = (each.replace("+", r"\+") for each in schema.get("allowed_schemes") or ())
    return generated | {"pattern": f"^({named})://"} if (named := "|".join(schemes)) else generated


def _with_unmasked_rules(generated: JsonSchemaValue, schema: Any) -> JsonSchemaValue:
    rules = [rule for rule in UNMASKED_RULES.get(schema["type"], ()) if schema.get(rule)]
    return {**generated, CHECKED_AFTER: rules} if rules else generated


def _tidy(schema: Any) -> None:
    """pydantic passes on whatever a field says, and some of its own words, as if they were JSON
    Schema's."""
    if not isinstance(schema, dict):
        return
    for own, keyword in BOUNDS.items():
        if own in schema:
            schema.setdefault(keyword, schema.pop(own))
    faulty = malformed(schema)
    for keyword in [key for key in schema if key in faulty or not _is_json(schema[key], key)]:
        del schema[keyword]
    unmasked = [keyword for keyword in faulty if keyword in BOUNDS.values()]
    match schema.get("format"):
        case "ipvanyaddress":
            schema["anyOf"] = [{"format": "ipv4"}, {"format": "ipv6"}]
        case str(name) if re.fullmatch("uuid[1-8]", name):
            schema |= {"format": "uuid", "pattern": f"^.{{14}}{name[4]}.{{4}}[89abAB]"}
        case str(name) if name not in HARMLESS_FORMATS:
            unmasked.append("format")
    if unmasked:
        schema[CHECKED_AFTER] = [*schema.get(CHECKED_AFTER, ()), *unmasked]
    for inner in [*(inner for _, inner in subschemas(schema)), *schema.get("$defs", {}).values()]:
        _tidy(inner)


def _is_json(value: Any, keyword: str) -> bool:
    """An annotation may hold `inf`. Subschemas have their own turn."""
    if keyword == "$defs" or next(subschemas({keyword: value}), None):
        return True
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def adapt(
    python_type: Any, generator: type[GenerateJsonSchema] = _Generator
) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter = python_type if isinstance(python_type, TypeAdapter) else TypeAdapter(python_type)
        return adapter, adapter.json_schema(schema_generator=generator)
    except (
        PydanticUserError,
        PydanticUndefinedAnnotation,
        PydanticSerializationError,
        TypeError,
        AttributeError,
    ) as error:
        reason = str(error).partition("\n")[0]
        raise SchemaError(
            f"{python_type!r} is neither a JSON Schema nor a type with a JSON form: {reason}"
        ) from error
