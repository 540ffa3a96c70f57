"""Brings tools, calls and results into the prompt, also where the chat template knows none.

The wording for such templates was chosen on SmolLM2, which can call but has never seen a result.
"""

import contextlib
import hashlib
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from typedraft._calls.prompts.messages import Message
from typedraft._tools.call import with_parsed_arguments
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import ConfigError
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.handle import PromptEncoder
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.tools.formats import CALL_ID, FORMATS, GENERAL, ToolFormat

_warned: weakref.WeakSet[PromptEncoder] = weakref.WeakSet()


def warn_of_unknown_format(tokenizer: PromptEncoder) -> None:
    if not tokenizer.abilities.knows_tool_format and tokenizer not in _warned:
        _warned.add(tokenizer)
        warnings.warn(
            "The model's chat template has no tool call format that typedraft knows, so a general "
            "one is used. Calls are still valid, but the model may choose them less well.",
            RuntimeWarning,
            stacklevel=2,
        )


def describe_tools(tools: Iterable[ToolFunction]) -> str:
    example = FORMATS[GENERAL].write([("function_name", '{"argument": "value"}')])
    return (
        "You are an expert at calling functions. Given a question and some functions, make the "
        "calls that answer it.\nIf none of the functions can be used, say so and refuse. Do the "
        "same if the question lacks a required parameter.\n\nThese are the tools that you have:\n"
        f"<tools>{dumps([tool.definition for tool in tools])}</tools>\n\n"
        "Calls MUST follow this format strictly, with NO other text. If no call is needed, leave "
        f"the list empty: '[]'.\n{example}"
    )


def demand_answer(question: str, description: str) -> Message:
    """Masks can stop a call, but a model that still means to make one then writes junk."""
    again = f": {question}" if len(question) < 300 else "."
    demand = (
        f"Answer my request{again}\n{description}"
        if description
        else f"Answer in plain words{again}"
    )
    return {"role": "user", "content": f"Call no more functions. {demand}"}


def for_template(messages: Sequence[Message], abilities: ChatAbilities) -> list[Message]:
    """OpenAI's messages, as the model's chat template needs them."""
    turns = [_cleaned(message, abilities) for message in messages]
    if not abilities.calls.parallel:
        turns = _one_call_a_turn(turns)
    if not abilities.shows_results:
        turns = [*_results_as_user_turns(turns)]
    if not abilities.shows_calls:
        turns = [_calls_as_text(turn, abilities.calls) for turn in turns]
    return turns


def _cleaned(message: Message, abilities: ChatAbilities) -> Message:
    def own_id(given: object) -> object:
        if not abilities.short_call_ids or re.fullmatch(CALL_ID, str(given)):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    turn = {key: value for key, value in message.items() if key != "tool_calls"}
    if turn["role"] == "tool":
        # A backslash keeps a result from closing its own tag, or from faking a call.
        tags = "|".join(map(re.escape, [*abilities.calls.tags, *abilities.calls.result_tags]))
        turn["content"] = re.sub(tags, lambda m: f"{m[0][0]}\\{m[0][1:]}", turn["content"])
        turn["tool_call_id"] = own_id(turn.get("tool_call_id"))
    if calls := message.get("tool_calls"):  # some templates ask only whether the key is there
        parsed = (with_parsed_arguments(call, may_be_cut=True) for call in calls)
        turn["tool_calls"] = [call | {"id": own_id(call.get("id"))} for call in parsed]
        if abilities.has_channels:  # gpt-oss's first template looks for these outside "function"
            turn["tool_calls"] = [call | call["function"] for call in turn["tool_calls"]]
    return turn


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each later call of a turn moves to just before its result."""
    turns: list[Message] = []
    waiting: list[Any] = []
    for message in messages:
        if message["role"] == "tool" and waiting and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        elif calls := message.get("tool_calls"):
            answered = [each.get("tool_call_id") for each in messages]
            first, *waiting = sorted(
                calls, key=lambda call: [*answered, call["id"]].index(call["id"])
            )
            message = {**message, "tool_calls": [first]}
        turns.append(message)
    return turns


def _results_as_user_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """In plain words, since a model that never saw a tag for them echoes the tag."""
    names: dict[str, str] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = ((names.get(str(m["tool_call_id"]), "call"), m["content"]) for m in group)
            lines = (f"The function {name} returned: {result}" for name, result in results)
            yield {"role": "user", "content": "\n".join(lines)}
            continue
        for message in group:
            names |= {str(c["id"]): c["function"]["name"] for c in message.get("tool_calls", ())}
            yield message


def _calls_as_text(message: Message, form: ToolFormat) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    return {
        "role": "assistant",
        "content": f"{message['content']}\n{_written(calls, form)}".lstrip(),
    }


def last_calls(prompt: object, form: ToolFormat) -> str:
    """The calls whose results end the conversation, as the model would write them again."""
    turns = prompt if isinstance(prompt, Sequence) and not isinstance(prompt, str) else ()
    with contextlib.suppress(AttributeError, TypeError, ConfigError):  # the prompt will say so
        for message in reversed(turns):
            if message.get("role") != "tool":
                calls = [*map(with_parsed_arguments, message.get("tool_calls") or ())]
                return _written(calls, form) if calls else ""
    return ""


def _written(calls: Iterable[Any], form: ToolFormat) -> str:
    functions = (call["function"] for call in calls)
    return form.write((f["name"], dumps(f["arguments"])) for f in functions)
