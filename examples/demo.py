"""The three things that typedraft is for, on the default model: a type, an agent, and speed."""

import time
from datetime import date
from decimal import Decimal

from pydantic import BaseModel

from typedraft import LLM, Agent, Seen, read_only


class Invoice(BaseModel):
    invoice_id: str
    customer: str
    due: date
    total: Decimal
    paid: bool


NOTE = "Invoice INV-2041 to Harbour Books Ltd comes to £1,275.50. It is due on 16 Mar 2026, unpaid."
QUESTION = "When will the order of priya@example.com arrive?"


@read_only
def find_order(email: Seen[str]) -> dict[str, str]:
    """Finds the id of a customer's order by their email address."""
    return {"order_id": {"priya@example.com": "B-48213"}[email]}


@read_only
def track_order(order_id: Seen[str]) -> dict[str, str]:
    """Gives the day on which an order will arrive."""
    return {"arrives": {"B-48213": "Thursday"}[order_id]}


class Contact(BaseModel):
    name: str
    company: str
    email: str
    city: str


PEOPLE = """List these contacts.
Margaret O'Neill, Northwind Traders, Dublin <margaret.oneill@northwind.example>
Daniel Kim, Blue Harbor Logistics, Seattle <daniel.kim@blueharbor.example>
Amara Okafor, Sunfield Energy, Lagos <amara.okafor@sunfield.example>"""


def typed(llm: LLM) -> Invoice:
    print(f"\n1. A typed value\n\n   {NOTE}\n")
    invoice = llm.generate(NOTE, schema=Invoice)
    print(f"   {invoice!r}")
    return invoice


def agent(llm: LLM) -> str:
    print(f"\n2. An agent, whose second call needs the first one's result\n\n   {QUESTION}\n")
    run = Agent(llm, [find_order, track_order]).run(QUESTION)
    for call in run.calls:
        print(f"   {call.name}({call.arguments}) -> {call.result}")
    print(f"   {run.value}")
    return run.value


def speculation(llm: LLM) -> list[Contact]:
    print("\n3. The same request with speculation off and on\n")
    results, seconds = [], []
    for speculate in (False, True):
        # Each has a cache of its own, so that the second cannot learn from the first.
        salt, started = str(speculate), time.perf_counter()
        result = llm.complete(PEOPLE, schema=list[Contact], speculate=speculate, cache_salt=salt)
        results.append(result)
        seconds.append(time.perf_counter() - started)
        tokens, steps = result.usage.output_tokens, result.usage.steps
        print(f"   {speculate=!s:5}  {tokens} tokens in {steps} steps and {seconds[-1]:.2f} s")
    same = "the same" if results[0].token_ids == results[1].token_ids else "different"
    print(f"   {seconds[0] / seconds[1]:.1f} times as fast, with {same} tokens:")
    for contact in results[1].value:
        print(f"   {contact!r}")
    return results[1].value


def main() -> None:
    with LLM() as llm:
        typed(llm)
        agent(llm)
        speculation(llm)
        print(f"\n{llm.stats()}")


if __name__ == "__main__":
    main()
