"""An agent that queries a shop's database in several steps, and answers with a typed value."""

import sqlite3

from pydantic import BaseModel

from typedraft import LLM, Agent, ToolError, read_only

database = sqlite3.connect(":memory:", check_same_thread=False)  # tools run on threads
database.row_factory = sqlite3.Row
database.executescript("""
    CREATE TABLE customers (customer_id, name, city);
    CREATE TABLE orders (order_id, customer_id, item, ordered_on);
    CREATE TABLE parcels (order_id, carrier, status);
    INSERT INTO customers VALUES (17, 'Priya Nair', 'Leeds'), (42, 'Kenji Sato', 'Porto');
    INSERT INTO orders VALUES
        (5108, 42, 'desk lamp', '2031-01-12'),
        (6390, 42, 'ceramic vase', '2031-03-02'),
        (6417, 17, 'rain jacket', '2031-03-05');
    INSERT INTO parcels VALUES
        (5108, 'Swiftpost', 'delivered'),
        (6390, 'Nordfreight', 'held at customs'),
        (6417, 'Swiftpost', 'in transit');
""")


def first_row(query: str, key: str | int) -> dict[str, object]:
    if (row := database.execute(query, [key]).fetchone()) is None:
        raise ToolError(f"Nothing was found for {key!r}.")  # the model sees this, and tries again
    return dict(row)


@read_only
def find_customer(name: str) -> dict[str, object]:
    """Find a customer's customer_id by their name."""
    return first_row("SELECT customer_id FROM customers WHERE name = ?", name)


@read_only
def latest_order(customer_id: int) -> dict[str, object]:
    """Get the order_id and item of a customer's latest order."""
    query = "SELECT order_id, item FROM orders WHERE customer_id = ? ORDER BY ordered_on DESC"
    return first_row(query, customer_id)


@read_only
def track_parcel(order_id: int) -> dict[str, object]:
    """Get the carrier and status of an order's parcel."""
    return first_row("SELECT carrier, status FROM parcels WHERE order_id = ?", order_id)


class Delivery(BaseModel):
    order_id: int
    item: str
    carrier: str
    status: str


with LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct") as llm:
    agent = Agent(
        llm,
        tools=[find_customer, latest_order, track_parcel],
        schema=Delivery,
        parallel_tool_calls=False,  # each step needs the result of the one before
    )
    run = agent.run("Find the customer Kenji Sato, get his latest order, and track its parcel.")
    for call in run.calls:
        print(f"{call.name}({call.arguments}) -> {call.result}")
    print(repr(run.value))
    usage = run.usage
    print(f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens came from the cache")
