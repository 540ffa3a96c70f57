"""What a newcomer sees first, on the default model."""

import runpy
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from typedraft import LLM

pytestmark = pytest.mark.slow


def test_the_demos_values_are_right(capsys):
    demo = runpy.run_path(str(Path(__file__).parents[1] / "examples/demo.py"))
    with LLM() as llm:
        invoice, answer, contacts = (demo[part](llm) for part in ("typed", "agent", "speculation"))
    assert dict(invoice) == {
        "invoice_id": "INV-2041",
        "customer": "Harbour Books Ltd",
        "due": date(2026, 3, 16),
        "total": Decimal("1275.50"),
        "paid": False,
    }
    assert "Thursday" in answer
    assert [tuple(dict(each).values()) for each in contacts] == [
        ("Margaret O'Neill", "Northwind Traders", "margaret.oneill@northwind.example", "Dublin"),
        ("Daniel Kim", "Blue Harbor Logistics", "daniel.kim@blueharbor.example", "Seattle"),
        ("Amara Okafor", "Sunfield Energy", "amara.okafor@sunfield.example", "Lagos"),
    ]
    printed = capsys.readouterr().out
    assert "track_order({'order_id': 'B-48213'})" in printed and "with the same tokens" in printed
