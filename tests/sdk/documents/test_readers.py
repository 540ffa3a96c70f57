"""A few seeds of each fuzzer."""

import random

import pytest

from fuzzing import CHECKS


@pytest.mark.parametrize(
    ("reader", "seeds"), [("pattern", 25), ("gbnf", 25), ("schema", 60), ("table", 150)]
)
def test_a_reader_agrees_with_its_oracle_and_refuses_damage_cleanly(reader, seeds):
    for seed in range(seeds):
        CHECKS[reader](random.Random(seed))


@pytest.mark.parametrize("seed", [2356, 6175, 13194])
def test_schemas_that_fuzzing_found(seed):
    """Only unnamed keys satisfy the first. In the others, validation refuses a listed option."""
    CHECKS["schema"](random.Random(seed))
