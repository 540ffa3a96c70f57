"""How model families write tool calls. The grammar, the prompt and the parser all follow these."""

import json
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """`opening`, then calls such as `{"name": "f", "arguments": {}}` with `separator` between them,
    then `closing`."""

    trigger: str
    """The start of the calls. Once it is written in free text, calls must follow."""
    opening: str
    separator: str
    closing: str
    arguments_key: str = "arguments"
    parallel: bool = True
    no_calls: str = ""
    """What the model writes to say that it needs no tool, if it was trained to say so."""
    never_starts_text: str = ""
    """Characters with which a small model begins a call of its own making, and never an answer."""

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Takes each call's name and the JSON text of its arguments."""
        written = (f"{self.head(name)}{arguments}}}" for name, arguments in calls)
        return self.opening + self.separator.join(written) + self.closing


FALLBACK = "list"
FORMATS = {
    # SmolLM2-1.7B was trained on this one. It serves wherever the chat template has none.
    FALLBACK: ToolFormat(
        "<tool_call>",
        "<tool_call>[",
        ", ",
        "]</tool_call>",
        no_calls="<tool_call>[]</tool_call>",
        never_starts_text="<[ \n",
    ),
    "hermes": ToolFormat(
        "<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
    ),
    "mistral": ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]"),
    "mistral_spaced": ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS] [", ", ", "]"),
    "llama3": ToolFormat('{"name": ', "", "", "", "parameters", parallel=False),
}
