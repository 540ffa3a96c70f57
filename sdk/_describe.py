"""Tells the model what the output must look like. Masks enforce the form, but not the meaning."""

import json
from functools import lru_cache

from typedraft.grammars.specs import Choice, Grammar, JsonSchema, Regex, Spec, StructuralTags


@lru_cache(maxsize=256)
def describe(spec: Spec) -> str:
    match spec:
        case JsonSchema(text):
            return f"Answer in JSON that follows this schema:\n{_schema(text)}"
        case Regex(pattern):
            return f"Answer with nothing but text that matches this regular expression: {pattern}"
        case Choice(options):
            return f"Answer with exactly one of: {', '.join(options)}"
        case Grammar(source):
            return f"Answer with nothing but text that follows this grammar:\n{source.strip()}"
        case StructuralTags(tags):
            forms = (
                f"{t.begin}JSON{t.end}, with the schema {_schema(t.schema.text)}" for t in tags
            )
            return "\n".join(["Your answer may include these tags:", *forms])


def _schema(text: str) -> str:
    return json.dumps(json.loads(text), ensure_ascii=False)
