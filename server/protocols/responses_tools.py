"""The tools of a request to the Responses API, each as a plain function for the model."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from typedraft.grammars.specs import Grammar, Regex
from typedraft.server.protocols.body import Json, function_tool, is_hosted, unsupported

HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
DEFAULT_NAMESPACE = "functions"
INPUT = "input"
"""The one parameter of the function that stands for a custom tool, which takes free text."""


class Offered(NamedTuple):
    definition: Json
    identity: Json
    """Its `name` and any `namespace`, as a call has them."""
    is_custom: bool = False
    grammar: Grammar | Regex | None = None
    """That a custom tool's input must follow."""


def offered(tools: Iterable[Any]) -> dict[str, Offered]:
    """By the name that the model calls them by."""
    found = (each for tool in tools if not is_hosted(tool, HOSTED) for each in _read(tool, None))
    return {flat_name(each.identity): each for each in found}


def flat_name(identity: Json) -> str:
    namespace, name = identity.get("namespace"), identity.get("name")
    return str(name) if namespace in (None, DEFAULT_NAMESPACE) else f"{namespace}.{name}"


def _read(tool: Any, namespace: str | None) -> Iterator[Offered]:
    match tool:
        case {"type": "namespace", "name": str(name), "tools": list(inner)} if not namespace:
            yield from (each for member in inner for each in _read(member, name))
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            identity = {"name": name} | ({"namespace": namespace} if namespace else {})
            if kind == "custom":
                yield _custom(tool, identity)
            else:
                described = tool.get("description"), tool.get("parameters")
                yield Offered(function_tool(flat_name(identity), *described), identity)
        case _:
            raise unsupported("A tool", tool)


def _custom(tool: Json, identity: Json) -> Offered:
    text: Json = {"type": "string"}
    grammar: Grammar | Regex | None = None
    match tool.get("format"):
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(rules)}:
            grammar = Grammar(rules) if syntax == "lark" else Regex(rules)
            text["description"] = f"It must follow this {syntax} grammar:\n{rules}"
            text |= {"pattern": f"^(?:{rules})$"} if syntax == "regex" else {}
        case None | {"type": "text"}:
            pass
        case other:
            raise unsupported("A custom tool's format", other)
    parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    definition = function_tool(flat_name(identity), tool.get("description"), parameters)
    return Offered(definition, identity, True, grammar)
