"""How model families write tool calls. The grammar, the prompt and the parser all follow these."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Syntax: TypeAlias = Literal["json", "loose json", "python", "gemma", "xml"]
"""Of a call's arguments. Loose JSON may have any blanks."""

NAME = "\0"
"""Stands for a tool's name."""
JSON_HEAD = f'{{"name": "{NAME}", "arguments": '
CALL_ID = "[A-Za-z0-9]{9}"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """`opening`, calls with `separator` between them, and `closing`. A call is a head, its
    arguments and a tail."""

    trigger: str = ""
    """Once it is written in free text, calls must follow. With none, they can only begin a turn."""
    opening: str = ""
    heads: tuple[str, ...] = (JSON_HEAD,)
    """The usual spelling first."""
    syntax: Syntax = "json"
    tail: str = "}"
    before_tail: str = ""
    """A pattern for what the model may add there."""
    separator: str = ""
    closing: str = ""
    parallel: bool = True
    tags: tuple[str, ...] = ()
    """Those that the model writes."""
    result_tags: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    """Tokens with which the model ends a turn of calls."""
    hint: str = ""
    """Gives the format away in the prompt of a template that shows tools, but no calls."""
    answer_opening: str = ""
    """What the model writes before an answer, where that has a channel of its own."""
    no_calls: str = ""
    """What the model writes to say that it needs no tool, if it was trained to say so."""
    never_starts_text: str = ""
    """Characters with which a small model begins a call of its own making, and never an answer."""
    repeats_when_done: bool = False
    """Whether the model, never having seen a result, calls on until it is asked to answer."""

    def spellings(self, name: str) -> list[str]:
        return [head.replace(NAME, name) for head in self.heads]

    def head(self, name: str) -> str:
        return self.spellings(name)[0]

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Takes each call's name and the JSON text of its arguments. A template that knows Gemma's
        syntax or XML writes the calls itself."""
        spell = _as_keywords if self.syntax == "python" else str
        written = (f"{self.head(name)}{spell(arguments)}{self.tail}" for name, arguments in calls)
        return self.opening + self.separator.join(written) + self.closing


def _as_keywords(arguments: str) -> str:
    def literal(value: Any) -> str:
        is_word = value is None or isinstance(value, bool)
        return str(value) if is_word else json.dumps(value, ensure_ascii=False)

    return f"({', '.join(f'{key}={literal(v)}' for key, v in json.loads(arguments).items())})"


def _llama3_heads() -> tuple[str, ...]:
    usual = f'"name": "{NAME}", "parameters": '
    spaced = [f"{{{usual}", f'{{"type": "function", {usual}']
    compact = [head.replace(" ", "") for head in spaced]
    return tuple(tag + head for tag in ("", "<|python_tag|>") for head in spaced + compact)


def _harmony_heads() -> tuple[str, ...]:
    """The recipient may stand after the channel or before it, and the type in several ways."""
    channel, to = "<|channel|>commentary", f" to=functions.{NAME}"
    types = (" <|constrain|>json", "<|constrain|>json", " json", "")
    return tuple(f"{x}{kind}<|message|>" for x in (channel + to, to + channel) for kind in types)


def _listed(trigger: str, blank: str = "", end: str = "", **fields: Any) -> ToolFormat:
    return ToolFormat(
        trigger=trigger,
        opening=f"{trigger}{blank}[",
        separator=", ",
        closing=f"]{end}",
        tags=(trigger, end) if end else (trigger,),
        **fields,
    )


def _wrapped(start: str, end: str, blank: str, **fields: Any) -> ToolFormat:
    return ToolFormat(
        trigger=start,
        opening=start + blank,
        separator=blank + end + blank + start + blank,
        closing=blank + end,
        **{"tags": (start, end), **fields},
    )


_RESPONSE = ("<tool_response>", "</tool_response>")
_MISTRAL_RESULTS = ("[TOOL_RESULTS]", "[/TOOL_RESULTS]")
_MISTRAL: dict[str, Any] = {"before_tail": f', "id": "{CALL_ID}"', "result_tags": _MISTRAL_RESULTS}

GENERAL, HARMONY = "list", "harmony"
FORMATS = {
    # SmolLM2-1.7B was trained on this one. It serves wherever the chat template has none.
    GENERAL: _listed(
        "<tool_call>",
        end="</tool_call>",
        result_tags=_RESPONSE,
        no_calls="<tool_call>[]</tool_call>",
        never_starts_text="<[ \n",
        repeats_when_done=True,
    ),
    "hermes": _wrapped(
        "<tool_call>", "</tool_call>", "\n", result_tags=_RESPONSE, hint='<tool_call>\n{"name"'
    ),
    "qwen_xml": _wrapped(
        *("<tool_call>", "</tool_call>", "\n"),
        heads=(f"<function={NAME}>\n",),
        syntax="xml",
        tail="",
        result_tags=_RESPONSE,
    ),
    "gemma4": _wrapped(
        *("<|tool_call>", "<tool_call|>", ""),
        heads=(f"call:{NAME}",),
        syntax="gemma",
        tail="",
        tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
        result_tags=("<|tool_response>", "<tool_response|>"),
        ends=("<|tool_response>",),
    ),
    "mistral": _listed("[TOOL_CALLS]", **_MISTRAL),
    "mistral_spaced": _listed("[TOOL_CALLS]", " ", **_MISTRAL),
    "mistral_args": ToolFormat(
        trigger="[TOOL_CALLS]",
        opening="[TOOL_CALLS]",
        heads=(f"{NAME}[ARGS]",),
        tail="",
        separator="[TOOL_CALLS]",
        tags=("[TOOL_CALLS]", "[ARGS]"),
        result_tags=_MISTRAL_RESULTS,
    ),
    "lfm2": _listed(
        "<|tool_call_start|>",
        end="<|tool_call_end|>",
        heads=(NAME,),
        syntax="python",
        tail="",
        result_tags=("<|tool_response_start|>", "<|tool_response_end|>"),
        hint="List of tools: ",
    ),
    "granite": _listed("<|tool_call|>", hint="<|start_of_role|>available_tools"),
    "phi": _listed("<|tool_call|>", end="<|/tool_call|>", hint="<|/tool|>"),
    "nemotron": _listed(
        "<TOOLCALL>", end="</TOOLCALL>", result_tags=("<TOOL_RESPONSE>", "</TOOL_RESPONSE>")
    ),
    HARMONY: ToolFormat(
        heads=_harmony_heads(),
        syntax="loose json",
        tail="",
        parallel=False,
        tags=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        ends=("<|call|>",),
        answer_opening="<|channel|>final<|message|>",
    ),
    "llama3": ToolFormat(
        heads=_llama3_heads(), syntax="loose json", parallel=False, tags=("<|python_tag|>",)
    ),
}
