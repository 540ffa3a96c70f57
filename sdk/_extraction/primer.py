"""Made-up examples for a small model that has none: they show how much of a line is a value."""

from collections.abc import Iterable
from typing import Any

from typedraft._extraction.schemas import COPIED, without_notes
from typedraft._prompts.messages import Message, message_of
from typedraft.grammars.schema.render import dumps

RECORDS = [
    (
        "Extract the shipment.",
        "Harbour Freight Lines\nQuay 4, Leith\nBill of lading BL-7781 page 1 of 1\n"
        "Shipped 12 May 2019, 14:20\nGross 1,240 kg Net 1,190 kg\nConsignee: Vela Foods, Porto",
        {"carrier": "Harbour Freight Lines", "shipped_on": "12 May 2019", "net_weight": "1,190 kg"},
    ),
    (
        "Extract the insurance letter.",
        "NORTHGATE MUTUAL INSURANCE LTD (NO. 204417)\n14 MILL LANE, DERBY\nTEL 01332 550 190\n"
        "POLICY: HX-20931 ISSUED 09:41\nCOVER FROM 03/02/2021 00:00\nEXCESS\n250.00\n"
        "ANNUAL PREMIUM\nGBP 412.80\nTHANK YOU",
        {
            "insurer": "NORTHGATE MUTUAL INSURANCE LTD",
            "policy": "HX-20931",
            "start_date": "03/02/2021",
            "premium": "412.80",
        },
    ),
]
TRIMS = [
    ("start date", "03/02/2021 00:00", "03/02/2021"),
    ("address", "14 Mill Lane, Derby DE1 3PF", "14 Mill Lane, Derby DE1 3PF"),
    ("insurer", "Northgate Mutual Ltd (no. 204417)", "Northgate Mutual Ltd"),
    ("weight", "1,190 kg", "1,190 kg"),
    ("order number", "Ref: HX-20931 page 1", "HX-20931"),
    ("title", "The Old Mill and Other Stories", "The Old Mill and Other Stories"),
]


def listed_fields(schema: Any) -> list[str]:
    """Of a flat record whose fields must all be copied, with their descriptions. Otherwise none."""
    members = schema.get("properties", {}) if isinstance(schema, dict) else {}
    for name, member in members.items():
        if without_notes(member) != COPIED or name not in schema.get("required", ()):
            return []
    return [
        f"{name} ({member['description']})" if "description" in member else name
        for name, member in members.items()
    ]


def record_messages(system: str | None, fields: Iterable[str], text: str) -> list[Message]:
    def ask(system: str | None, fields: Iterable[str], text: str) -> str:
        return f"{system or ''}\nFields: {', '.join(fields)}\n\nText: {text}".lstrip()

    shown = [(ask(task, value, sample), value) for task, sample, value in RECORDS]
    return _turns(shown, ask(system, fields, text))


def trim_messages(name: str, value: str) -> list[Message]:
    def ask(name: str, value: str) -> str:
        return f"Text: {value}\nCopy only the {name.replace('_', ' ')}."

    return _turns([(ask(field, whole), part) for field, whole, part in TRIMS], ask(name, value))


def _turns(shown: Iterable[tuple[str, Any]], question: str) -> list[Message]:
    pairs = ((message_of("user", x), message_of("assistant", dumps(y))) for x, y in shown)
    return [*(message for pair in pairs for message in pair), message_of("user", question)]
