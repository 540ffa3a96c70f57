"""Learns what a chat template can do, by rendering a few small conversations."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from typedraft.decoding.errors import ConfigError
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.chat.template import ChatTemplate, Message
from typedraft.grammars.reasoning import HARMONY_TAGS, KNOWN_TAGS, ThoughtTags
from typedraft.grammars.tools.formats import FORMATS, GENERAL, HARMONY

SWITCHES = ("enable_thinking", "thinking")
SYSTEM, USER, ANSWER = (
    {"role": role, "content": f"Probe{role}"} for role in ("system", "user", "assistant")
)
NAME, DESCRIPTION, RESULT = "probe_function", "Probedescription", "Proberesult"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS},
}
AS_HARMONY: dict[str, Any] = {
    "tool_format": HARMONY,
    "knows_tool_format": True,
    "tools_go_in": "template",
    "shows_calls": True,
    "shows_results": True,
    "thought": HARMONY_TAGS,
    "thinks_by_default": True,
}
"""gpt-oss's templates write its channels otherwise than the model does, so probing cannot tell."""


def probe(template: ChatTemplate, added_tokens: Collection[str]) -> ChatAbilities:
    return _Probe(template, added_tokens).abilities()


def _exchange(call_id: str = "a" * 9) -> list[Message]:
    call = {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": {"a": "b"}}}
    return [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": RESULT, "tool_call_id": call_id},
    ]


class _Probe:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self.template, self.added_tokens = template, added_tokens

    def text(self, messages: list[Message], opens_turn: bool = True, **options: Any) -> str:
        """Empty if the template refuses."""
        with contextlib.suppress(ConfigError):
            return self.template.render(messages, opens_turn, options)
        return ""

    def abilities(self) -> ChatAbilities:
        system, tools = SYSTEM["content"], self.tools()
        with_results = self.text([SYSTEM, *_exchange()], tools=[TOOL])
        answered = self.text([USER, ANSWER], opens_turn=False).removeprefix(self.text([USER]))
        abilities = ChatAbilities(
            system_role=system in self.text([SYSTEM, USER]),
            system_after_results=system in with_results or not tools.get("shows_results"),
            later_system=self.text([SYSTEM, USER, ANSWER, SYSTEM, USER]).count(system) == 2,
            must_alternate=self.text([USER, USER]).count(USER["content"]) < 2,
            opens_with_space=answered.startswith(f" {ANSWER['content']}"),
            **tools,
            **self.thinking(),
        )
        is_harmony = "<|channel|>final<|message|>" in self.template.source
        return replace(abilities, **AS_HARMONY) if is_harmony else abilities

    def tools(self) -> dict[str, Any]:
        offer, exchange = self.text([USER], tools=[TOOL]), self.text(_exchange(), tools=[TOOL])
        place = "template"
        if DESCRIPTION not in offer:
            place, offer = "system field", self.text([{**SYSTEM, "tools": DESCRIPTION}, USER])
        written = [
            name for name, form in FORMATS.items() if form.opening + form.head(NAME) in exchange
        ]
        hinted = [name for name, form in FORMATS.items() if form.hint and form.hint in offer]
        shows_calls = exchange.count(NAME) > offer.count(NAME)
        if DESCRIPTION not in offer or not (found := written if shows_calls else hinted):
            return {"tool_format": GENERAL, "knows_tool_format": "SmolLM" in self.text([USER])}
        return {
            "tool_format": found[0],
            "tools_go_in": place,
            "shows_calls": shows_calls,
            "shows_results": RESULT in exchange,
            "short_call_ids": bool(exchange) and not self.text(_exchange("call_0"), tools=[TOOL]),
        }

    def thinking(self) -> dict[str, Any]:
        default = on = off = self.text([USER])
        switch = None
        for name in SWITCHES:
            if len({*(both := [self.text([USER], True, **{name: v}) for v in (True, False)])}) == 2:
                switch, (on, off) = name, both
                break
        known = (
            *(tags for tags in KNOWN_TAGS if tags.closing in self.template.source),
            *(tags for tags in KNOWN_TAGS if tags.closing in self.added_tokens),
        )
        tags = known[0] if known else ThoughtTags()
        is_opened, (_, closed, gap) = tags.is_open_in(on), off.rpartition(tags.closing)
        if closed and not gap.strip():
            tags = tags._replace(gap=gap)
        elif is_opened or f"{tags.closing}\\n\\n" in self.template.source:
            tags = tags._replace(gap="\n\n")
        return {
            "thought": tags,
            "thinking_switch": switch,
            "thinks_by_default": default == on and (is_opened or switch is not None),
            "prompt_opens_thought": is_opened,
        }
