"""Extracts typed records from support messages with the default model, and shows the speed."""

import time
from typing import Literal

from pydantic import BaseModel

from typedraft import LLM


class Ticket(BaseModel):
    customer: str
    order_number: int
    product: str
    problem: Literal["damaged", "late", "wrong item", "overcharged"]


EXAMPLES = [
    (
        "Order 7731 was meant to arrive last Monday and I am still waiting for my rain jacket. "
        "Regards, Tom Weller",
        Ticket(customer="Tom Weller", order_number=7731, product="rain jacket", problem="late"),
    ),
    (
        "This is Ines Duarte. You billed me twice for the table fan in order 20954.",
        Ticket(
            customer="Ines Duarte", order_number=20954, product="table fan", problem="overcharged"
        ),
    ),
]
MESSAGES = [
    "Hi, my name is Priya Nair. The espresso machine from order 48213 came with a cracked tank.",
    "It has been three weeks and the standing desk has not arrived. Order 90417. Marcus Webb",
    "Elena Rossi here, about order 11852: the hiking boots were listed at $89 but I paid $129.",
    "The box was crushed and the ceramic vase inside is in pieces. Order number 66390. Kenji Sato",
    "I ordered a wool blanket (order 35076) and you sent the wrong item, a pillow. - Amara Okafor",
    "Where is my bike helmet? Order 72148 is ten days overdue. Thanks, Lucas Meyer",
]


def main() -> None:
    with LLM() as llm:
        started = time.perf_counter()
        tokens = steps = 0
        for message in MESSAGES:
            result = llm.complete(message, schema=Ticket, examples=EXAMPLES)
            usage = result.usage
            print(f"\n{message}\n  {result.value!r}")
            print(
                f"  {usage.output_tokens} tokens, {usage.steps} steps, {usage.total_seconds:.2f} s"
            )
            for field, confidence in result.uncertain(0.7).items():
                print(f"  unsure of {field}: {confidence:.2f}")
            tokens, steps = tokens + usage.output_tokens, steps + usage.steps
        seconds = time.perf_counter() - started
        print(
            f"\n{60 * len(MESSAGES) / seconds:.0f} records a minute, {tokens / seconds:.0f} "
            f"tokens a second, {tokens / steps:.1f} tokens a step ({llm.stats().kernels} kernels)"
        )


if __name__ == "__main__":
    main()
