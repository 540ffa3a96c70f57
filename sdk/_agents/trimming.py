"""Shortens what the model is shown of a conversation that has outgrown its context."""

import contextlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from typedraft._calls.plan import Plan
from typedraft.decoding.errors import ContextLengthError

LEFT_OUT = "[This result was left out, since the conversation is too long.]"
ANSWER_TOKENS = 1024


def trimmed(plan: Plan, messages: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], int]:
    """With how many messages were changed or left out.

    The oldest results go first, and then the oldest exchanges. The instructions, the user's last
    message and the last turn's results always stay.
    """
    context = plan.engine.info.context
    room = min(plan.settings.params.max_tokens or ANSWER_TOKENS, context // 4)
    roles = [message["role"] for message in messages]
    last_turn = max((n for n, role in enumerate(roles) if role != "tool"), default=0)
    results = [n for n, role in enumerate(roles[:last_turn]) if role == "tool"]
    starts = [n for n, role in enumerate(roles) if role == "user"]

    def after(cuts: int) -> list[dict[str, Any]]:
        emptied, dropped = results[:cuts], max(cuts - len(results), 0)
        gone = range(starts[0], starts[dropped]) if dropped else ()
        return [
            message | {"content": LEFT_OUT} if n in emptied else message
            for n, message in enumerate(messages)
            if n not in gone
        ]

    def fits(cuts: int) -> bool:
        with contextlib.suppress(ContextLengthError):
            forms = (plan.prompts.encode(after(cuts), [], may_call=x) for x in (True, False))
            return max(map(len, forms)) + room <= context
        return False

    most = len(results) + max(len(starts) - 1, 0)
    shown = after(0 if fits(0) else min(bisect_left(range(most + 1), True, key=fits), most))
    kept = {*map(id, shown)}
    return shown, sum(id(message) not in kept for message in messages)
