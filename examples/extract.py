"""Reads support emails with the default model, and shows where each value stands in its text."""

import time
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from typedraft import LLM, Verbatim


class Ticket(BaseModel):
    customer: Verbatim | None
    order_number: Annotated[Verbatim, Field(pattern=r"^[A-Z-]*\d{4,}$")] | None
    product: Verbatim
    problem: Literal["damaged", "late", "wrong item", "overcharged"]


EXAMPLES = [
    (
        "Subject: still waiting\n\nOrder 7731 was meant to arrive last Monday, and there is no "
        "sign of my rain jacket.\n\nRegards,\nTom Weller",
        Ticket(customer="Tom Weller", order_number="7731", product="rain jacket", problem="late"),
    ),
    (
        "Subject: double charge\n\nYou billed me twice for the table fan. Please refund one.",
        Ticket(customer=None, order_number=None, product="table fan", problem="overcharged"),
    ),
    (
        "Subject: A-20954\n\nThis is Ines Duarte. The vase came today, smashed to bits.",
        Ticket(customer="Ines Duarte", order_number="A-20954", product="vase", problem="damaged"),
    ),
    (
        "Subject: not mine\n\nI asked for a garden hose in order 5502, and got a rake.\nSam Ito",
        Ticket(
            customer="Sam Ito", order_number="5502", product="garden hose", problem="wrong item"
        ),
    ),
]
EMAILS = [
    "Subject: Re: your delivery on 4 March\n\nHello,\n\nThe espresso machine from order 48213 came "
    "with a cracked tank, and leaks all over the counter. I can send photos.\n\nPriya Nair\n"
    "Tel. 020 7946 0311",
    "Subject: where is it?\n\nIt has been three weeks and the standing desk has not arrived. "
    "I have called twice.\n\nMarcus Webb",
    "Subject: invoice for order B-11852\n\nThe hiking boots were listed at $89 but I paid $129. "
    "Please return the difference to my card.\n\nThanks,\nElena Rossi",
    "Subject: 35076\n\nI ordered a wool blanket and you sent me a pillow.\n\n- Amara Okafor",
]


def main() -> None:
    with LLM() as llm:
        started = time.perf_counter()
        results = llm.extract(EMAILS, schema=Ticket, examples=EXAMPLES, progress=False)
        seconds = time.perf_counter() - started
    for email, result in zip(EMAILS, results, strict=True):
        print(f"\n{email}\n")
        for field, value in result.value:
            source = result.sources.get(f"/{field}")
            where = f"text[{source.start}:{source.end}]" if source else ""
            sure = result.confidence[f"/{field}"]
            print(f"    {field:13} {value!r:20} {where:14} confidence {sure:.2f}")
    print(f"\n{60 * len(EMAILS) / seconds:.0f} records a minute")


if __name__ == "__main__":
    main()
