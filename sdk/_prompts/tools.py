"""Brings tools, calls and results into the prompt, also where the chat template knows none.

The wording for such templates was chosen on SmolLM2, which can call but has never seen a result.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from typedraft._prompts.messages import Message
from typedraft._tools.call import with_parsed_arguments
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import ConfigError
from typedraft.engine.handle import PromptEncoder
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.tool_formats import FALLBACK, FORMATS

TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def describe_tools(tools: Iterable[ToolFunction]) -> str:
    example = FORMATS[FALLBACK].write([("function_name", '{"argument": "value"}')])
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


def for_template(messages: Sequence[Message], tokenizer: PromptEncoder) -> list[Message]:
    """OpenAI's messages, as the tokenizer's chat template needs them."""
    structure = re.compile("|".join(map(re.escape, [*TAGS, *tokenizer.markers])))
    turns: list[Message] = []
    for message in messages:
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        if turn["role"] == "tool":
            # A backslash keeps a result from closing its own tag, or from faking a call.
            turn["content"] = structure.sub(lambda m: f"{m[0][0]}\\{m[0][1:]}", turn["content"])
        if calls := message.get("tool_calls"):  # some templates ask only whether the key is there
            turn["tool_calls"] = [*map(with_parsed_arguments, calls)]
        turns.append(turn)
    return [*_as_plain_turns(turns)] if tokenizer.tool_format == FALLBACK else turns


def _as_plain_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Results are in plain words, since a model that never saw a tag for them echoes the tag."""
    names: dict[str, str] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = ((names.get(str(m.get("tool_call_id")), "call"), m["content"]) for m in group)
            lines = (f"The function {name} returned: {result}" for name, result in results)
            yield {"role": "user", "content": "\n".join(lines)}
            continue
        for message in group:
            if not (calls := message.get("tool_calls")):
                yield message
                continue
            names |= {str(call.get("id")): call["function"]["name"] for call in calls}
            text = f"{message['content']}\n{_written(calls)}"
            yield {"role": "assistant", "content": text.lstrip()}


def last_calls(prompt: object) -> str:
    """The calls whose results end the conversation, as the model would write them again."""
    turns = prompt if isinstance(prompt, Sequence) and not isinstance(prompt, str) else ()
    with contextlib.suppress(
        AttributeError, TypeError, ConfigError
    ):  # building the prompt will say so
        for message in reversed(turns):
            if message.get("role") != "tool":
                calls = [*map(with_parsed_arguments, message.get("tool_calls") or ())]
                return _written(calls) if calls else ""
    return ""


def _written(calls: Iterable[Any]) -> str:
    functions = (call["function"] for call in calls)
    return FORMATS[FALLBACK].write((f["name"], dumps(f["arguments"])) for f in functions)
