"""Where output ends, and what text it shows."""

import random

import pytest
from pydantic import BaseModel

from typedraft import Regex, TruncatedError
from typedraft.decoding.text import OutputText

from scripts import Replay, drafting, prefers, says
from tiny import END, START, TURN_END


class Flag(BaseModel):
    ok: bool


def test_both_end_tokens_stay_masked_until_the_value_is_whole(scripted):
    def likes(*state):
        return says('"Ada"')(*state) | {END: 999, START: 998}

    llm = scripted(likes)
    assert llm.generate("hi", schema=str) == "Ada"
    assert llm.complete("hi").token_ids == [END]


def test_min_tokens_never_empties_a_mask(scripted):
    llm = scripted(prefers({TURN_END: 9, b"7": 5}))
    assert llm.generate("hi", schema=bool, min_tokens=20) in (True, False)
    assert llm.generate("hi", schema=int, min_tokens=3) == 777
    assert llm.generate("hi", min_tokens=3) == "777"
    assert llm.generate("hi", min_tokens=3, stop="7") == "777"


def test_stops_apply_in_text_order_within_one_step(scripted, vocabulary):
    tokens = vocabulary.encode(b"ab;cdEND and on")
    llm = scripted(says("ab;cdEND and on"), speculative_config=drafting(Replay(tokens)))
    pieces = list(llm.stream("hi", stop=["END", ";"]))
    result = pieces[-1].result
    assert ("".join(piece.delta for piece in pieces), result.text) == ("ab", "ab")
    assert (result.finish_reason, result.usage.steps) == ("stop", 1)


def test_no_piece_of_a_stop_string_is_streamed(scripted):
    llm = scripted(says("an ENigma END", bytewise=True), speculative_config={"method": "none"})
    assert [p.delta for p in llm.stream("hi", stop="END")][3:] == ["ENi", "g", "m", "a", " ", ""]
    assert llm.generate("hi", stop="END", max_tokens=5) == "an EN"


@pytest.mark.parametrize("seed", range(50))
def test_any_split_into_tokens_gives_the_same_text(seed):
    chance = random.Random(seed)
    whole, stop = "".join(chance.choices("ab山", k=30)), "".join(chance.choices("ab山", k=3))
    data, text, shown, stopped = whole.encode(), OutputText([stop]), "", False
    while data and not stopped:
        size = chance.randint(1, 5)
        delta, stopped = text.add(data[:size])
        shown, data = shown + delta, data[size:]
    assert (shown + text.flush(), stopped) == (whole.split(stop)[0], stop in whole)


def test_stop_token_ids_and_ignore_eos(scripted, vocabulary):
    llm = scripted(says("a;b", bytewise=True))
    assert llm.generate("hi", stop_token_ids=[vocabulary.ids[b";"]]) == "a"
    result = llm.complete("hi", ignore_eos=True, max_tokens=6)
    assert (result.text, result.token_ids[3:], result.finish_reason) == (
        "a;b",
        [TURN_END] * 3,
        "length",
    )


def test_a_padding_id_is_never_sampled(llm, vocabulary):
    padding = vocabulary.size - 1
    for schema in (None, str):
        for temperature in (0, 1):
            options = {"logit_bias": {padding: 1000}, "temperature": temperature, "max_tokens": 9}
            tokens = llm.complete("hi", schema=schema, seed=1, **options).token_ids
            assert tokens and max(tokens) < vocabulary.size - 21


def test_characters_that_arrive_a_byte_at_a_time(scripted):
    llm = scripted(says("山🦉", bytewise=True), speculative_config={"method": "none"})
    assert [piece.delta for piece in llm.stream("hi")] == ["山", "🦉", ""]
    assert llm.generate("hi", max_tokens=5) == "山"


@pytest.mark.parametrize("layout", ["line", "indented", "free"])
def test_a_model_that_loves_newlines_still_finishes(scripted, layout):
    llm = scripted(prefers({b"\n": 9, b"t": 5, b" true": 5}))
    assert llm.generate("hi", schema=Flag, layout=layout) == Flag(ok=True)


@pytest.mark.parametrize(("schema", "text"), [(int, "11111111"), (list[int], "[1111111")])
def test_a_value_that_never_ends_is_an_error_with_no_retry(scripted, schema, text):
    llm = scripted(prefers({b"1": 9, b"[": 9}))
    result = llm.complete("hi", schema=schema, max_tokens=8)
    with pytest.raises(TruncatedError, match="max_tokens") as raised:
        _ = result.value
    assert (raised.value.text, result.finish_reason, result.attempts) == (text, "length", 1)


def test_a_stop_string_does_not_pass_off_a_cut_value(scripted):
    with pytest.raises(TruncatedError, match="stop"):
        scripted(says("1234")).generate("hi", schema=int, stop="3")


def test_forced_tokens_count_towards_max_tokens(llm):
    whole = llm.complete("hi", schema=Regex("Ada lives in London"))
    count = whole.usage.output_tokens
    assert (whole.usage.forced_tokens, whole.usage.steps) == (count, 0)
    assert llm.generate("hi", schema=Regex("Ada lives in London"), max_tokens=count) == whole.text
    with pytest.raises(TruncatedError):
        llm.generate("hi", schema=Regex("Ada lives in London"), max_tokens=count - 1)
