"""What a chat template can do. The prompt, the grammar and the parser all follow from this."""

from dataclasses import dataclass, field
from typing import Literal

from typedraft.grammars.reasoning import ThoughtTags
from typedraft.grammars.tools.formats import FORMATS, GENERAL, ToolFormat


@dataclass(frozen=True, kw_only=True)
class ChatAbilities:
    system_role: bool = True
    system_after_results: bool = True
    """Whether the system message is still shown when a tool's result ends the conversation."""
    later_system: bool = True
    """Whether a system message may stand between others."""
    must_alternate: bool = False
    opens_with_space: bool = False
    """Whether the model's turn does, as a part of its first token."""

    tool_format: str = GENERAL
    knows_tool_format: bool = True
    """False if the model was perhaps never trained on `tool_format`."""
    tools_go_in: Literal["template", "system field", "instructions"] = "instructions"
    shows_calls: bool = False
    shows_results: bool = False
    short_call_ids: bool = False
    """Whether an id must be nine letters or digits."""

    thought: ThoughtTags = field(default_factory=ThoughtTags)
    thinking_switch: str | None = None
    """The template's variable that turns thinking on and off."""
    thinks_by_default: bool = False
    prompt_opens_thought: bool = False
    """Whether it does so when thinking is on."""

    @property
    def calls(self) -> ToolFormat:
        return FORMATS[self.tool_format]

    @property
    def own_tags(self) -> tuple[str, ...]:
        """Those that the model itself writes."""
        return (*self.calls.tags, self.thought.opening_tag, self.thought.closing)

    @property
    def has_channels(self) -> bool:
        """Whether the same tags also part the turns. Such a model always begins with a thought."""
        return bool(self.calls.answer_opening)
