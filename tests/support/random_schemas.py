"""Seeded random schemas and values, over an alphabet small enough that they often fit."""

KEYS = ["a", "b", "ab"]
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    2,
    6,
    -3,
    15,
    0.5,
    1.25,
    -0.1,
    "",
    "a",
    "b",
    "ab",
    "ba",
    "aab",
    'é"\n',
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[ab]{1,2}$", "^(?!a)", "a|^$"]


def random_value(chance, depth=2):
    match chance.randrange(4) if depth else 0:
        case 2:
            return [random_value(chance, depth - 1) for _ in range(chance.randrange(4))]
        case 3:
            keys = chance.sample([*KEYS, "c"], chance.randrange(4))
            return {key: random_value(chance, depth - 1) for key in keys}
    return chance.choice(SCALARS)


def random_schema(chance, depth=2):
    def sub():
        return random_schema(chance, depth - 1) if chance.random() < 0.9 else chance.random() < 0.5

    def some(population):
        return chance.sample(population, chance.randint(1, 2))

    by_type = {
        "number": {
            "minimum": lambda: chance.choice([-3, 0, 0.5, 1]),
            "exclusiveMinimum": lambda: chance.choice([-0.1, 0, 1]),
            "maximum": lambda: chance.choice([1, 1.25, 6, 120]),
            "exclusiveMaximum": lambda: chance.choice([0, 2, 15]),
            "multipleOf": lambda: chance.choice([0.25, 1.5, 2, 3]),
        },
        "string": {
            "minLength": lambda: chance.randrange(3),
            "maxLength": lambda: chance.randint(2, 4),
            "pattern": lambda: chance.choice(PATTERNS),
        },
        "array": {
            "items": sub,
            "prefixItems": lambda: [sub() for _ in range(chance.randint(1, 2))],
            "minItems": lambda: chance.randrange(3),
            "maxItems": lambda: chance.randint(2, 3),
            "uniqueItems": lambda: True,
            "contains": sub,
        },
        "object": {
            "properties": lambda: {key: sub() for key in some(KEYS)},
            "required": lambda: some(KEYS),
            "additionalProperties": lambda: chance.random() < 0.5 and sub(),
            "patternProperties": lambda: {pattern: sub() for pattern in some(PATTERNS)},
            "propertyNames": lambda: chance.choice(
                [{"maxLength": 1}, {"enum": KEYS}, {"pattern": "b"}]
            ),
            "minProperties": lambda: chance.randrange(3),
            "maxProperties": lambda: chance.randint(2, 3),
            "dependentRequired": lambda: {"a": ["b"]},
            "dependentSchemas": lambda: {"b": sub()},
        },
    }
    by_type["integer"] = by_type["number"]
    kind = chance.choice(TYPES + TYPES[-2:] * 2 if depth > 0 else TYPES[:5])
    schema = {"type": kind} if chance.random() < 0.8 else {}
    schema |= {key: make() for key, make in by_type.get(kind, {}).items() if chance.random() < 0.35}
    if chance.random() < 0.15:
        schema = {"enum": chance.sample(SCALARS, 4)}
    if depth > 0 and chance.random() < 0.4:
        match chance.choice(["allOf", "anyOf", "oneOf", "not", "if"]):
            case "not":
                schema["not"] = sub()
            case "if":
                schema |= {"if": sub(), "then": sub(), "else": sub()}
            case combinator:
                schema[combinator] = [sub(), sub()]
    return schema
