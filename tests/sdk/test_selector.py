"""What the selector keeps of a model's list when there are no examples."""

import pytest

from typedraft._extraction.candidates import decisions_of
from typedraft._extraction.findings import Finding
from typedraft._extraction.priors import PRIOR
from typedraft._extraction.questions import DOUBTFUL


@pytest.mark.parametrize(("sureness", "kept"), [(0.6, ["Ada"]), (0.1, [])])
def test_a_model_that_had_nearly_ended_a_list_keeps_an_item_that_it_favours(sureness, kept):
    listed = Finding([Finding("Ada", confidence=sureness)])
    (decision,) = decisions = decisions_of(listed)
    decision.candidates[0].features["would stop"] = 0.9 * DOUBTFUL
    PRIOR.select(listed, decisions)
    assert listed.value == kept
