"""Numbers, dates, times and durations that the model copies as its prompt spells them."""

import json
import random
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import product
from typing import Annotated

import arrow
import jsonschema
import openai
import pytest
from babel import dates, numbers, units
from pydantic import BaseModel, Field, create_model
from starlette.testclient import TestClient

from typedraft import ConfigError, StructuralTags, Tag, TruncatedError, Verbatim
from typedraft.grammars.spellings.prompt import spellings_in
from typedraft.grammars.tools.formats import FORMATS
from typedraft.server.app import ServerOptions, create_app
from typedraft.testing import ScriptedLLM

import tiny
from scripts import prefers, says

LOCALES = (
    *("en_US", "en_GB", "en_IN", "de_DE", "de_CH", "fr_FR", "es_ES", "it_IT", "pt_BR", "nl_NL"),
    *("sv_SE", "da_DK", "fi_FI", "pl_PL", "cs_CZ", "hu_HU", "ru_RU", "uk_UA", "tr_TR", "el_GR"),
    *("ja_JP", "zh_CN", "ko_KR", "hi_IN", "ar_EG", "he_IL", "vi_VN", "id_ID"),
)


class Delivery(BaseModel):
    day: date
    units: int
    total: Decimal
    note: str


TEXT = "On 16 Mar 2026 came 23,262 units for $1,234.50."
COPIED = '{"day": "16 Mar 2026", "units": 23,262, "total": 1,234.50, "note": "16 Mar 2026"}'
STANDARD = '{"day": "2026-03-16", "units": 23262, "total": "1234.50", "note": "16 Mar 2026"}'


def one(kind):
    return create_model("One", value=(kind, ...), last=(bool, ...))


def reply(kind, spelled):
    quote = "" if kind in (int, float) else '"'
    return f'{{"value": {quote}{spelled}{quote}, "last": true}}'


@pytest.fixture
def copy(scripted):
    """What comes back when a model, under the real masks, copies `spelled` out of a text."""
    script = {}
    llm = scripted(says(lambda prompt: script["reply"]))

    def run(kind, spelled, text="It says: {}", **options):
        script["reply"] = reply(kind, spelled)
        prompt = text.format(spelled)
        result = llm.complete(prompt, schema=one(kind), describe_schema=False, **options)
        assert llm.script.vocabulary.decode(result.token_ids).decode() == script["reply"], spelled
        return result.value.value, result.confidence["/value"]

    return run


@pytest.mark.parametrize("locale", LOCALES)
def test_what_other_libraries_write_in_a_locale_comes_back(copy, locale):
    chance = random.Random(locale)
    for width in ("short", "medium", "long", "full"):
        day = date(2000, 1, 1) + timedelta(chance.randrange(15_000))
        assert copy(date, dates.format_date(day, width, locale), locale=locale)[0] == day
        count = chance.randrange(10 ** chance.randint(1, 9)) * chance.choice([1, 1, -1])
        amount = Decimal(count).scaleb(-chance.choice([1, 2, 3]))
        for kind, value in ((int, count), (float, amount), (Decimal, amount)):
            spelled = numbers.format_decimal(value, locale=locale, numbering_system="default")
            spelled = spelled.lstrip("\u061c\u200e")
            assert copy(kind, spelled, locale=locale)[0] == kind(value)
    for style in ("D MMMM YYYY", "MMMM D, YYYY"):
        if locale[:2] not in ("ja", "zh", "ko", "vi", "hi"):  # they have no such style
            spelled = arrow.get(day).format(style, locale=locale[:2])
            assert copy(date, spelled, locale=locale)[0] == day
    clock = time(chance.randrange(24), chance.randrange(60))
    assert copy(time, dates.format_time(clock, "short", locale=locale), locale=locale)[0] == clock
    hours = chance.randint(3, 99)
    spelled = units.format_unit(hours, "duration-hour", locale=locale)
    assert copy(timedelta, spelled, locale=locale)[0] == timedelta(hours=hours)


EAST = timezone(timedelta(hours=5, minutes=30))
SURE = [
    (int, "23,262", 23262),
    (int, "65.044", 65044),
    (int, "46'411", 46411),
    (int, "12,34,567", 1234567),
    (int, "1,200.00", 1200),
    (int, "007", 7),
    (float, "1.234,56", 1234.56),
    (float, "6 132,14", 6132.14),
    (float, "−12,5", -12.5),
    (float, ".5", 0.5),
    (Decimal, "1.234,56", Decimal("1234.56")),
    (Decimal, "3." + "14" * 25, Decimal("3." + "14" * 25)),
    (date, "Jan 1, 2022", date(2022, 1, 1)),
    (date, "3rd of Sept. 1999", date(1999, 9, 3)),
    (date, "Montag, 16. März 2026", date(2026, 3, 16)),
    (date, "25/12/2026", date(2026, 12, 25)),
    (date, "12/25/2026", date(2026, 12, 25)),
    (date, "2026年3月4日", date(2026, 3, 4)),
    (time, "3:30 pm", time(15, 30)),
    (time, "12 a.m.", time(0)),
    (time, "10.45PM", time(22, 45)),
    (time, "22h05", time(22, 5)),
    (time, "16.00 Uhr", time(16)),
    (datetime, "16 Mar 2026 at 3:30 pm", datetime(2026, 3, 16, 15, 30)),
    (datetime, "2026-03-16 15:30", datetime(2026, 3, 16, 15, 30)),
    (datetime, "9:05 UTC on 25.12.2026", datetime(2026, 12, 25, 9, 5, tzinfo=UTC)),
    (datetime, "25/12/2026 09:05:01 +05:30", datetime(2026, 12, 25, 9, 5, 1, tzinfo=EAST)),
    (timedelta, "1 hour and 30 minutes", timedelta(minutes=90)),
    (timedelta, "2,5 Tage", timedelta(hours=60)),
    (timedelta, "1h05", timedelta(minutes=65)),
    (Decimal, "-$1,240.50", Decimal("-1240.50")),
    (Decimal, "1.240,50-", Decimal("-1240.50")),
    (float, "–86.20", -86.2),
    (float, "CHF-1’204.35", -1204.35),
    (float, "86,20 €-", -86.2),
    (int, "2.5 million", 2_500_000),
    (int, "$1.2bn", 1_200_000_000),
    (int, "2,5 Mio.", 2_500_000),
    (int, "3億", 300_000_000),
    (float, "1 1/2", 1.5),
    (float, "2¾", 2.75),
    (time, "午後3時半", time(15, 30)),
    (time, "8 Uhr abends", time(20)),
    (time, "7:15 in the evening", time(19, 15)),
    (datetime, "Wed Jun 4 14:30:10 2031", datetime(2031, 6, 4, 14, 30, 10)),
    (datetime, "Nov 18 09:05:41 +0000 2031", datetime(2031, 11, 18, 9, 5, 41, tzinfo=UTC)),
    (datetime, "4 June 2031 14:30 -0500", datetime(2031, 6, 4, 19, 30, tzinfo=UTC)),
    (datetime, "4 June 2031 14:30 UTC +2", datetime(2031, 6, 4, 12, 30, tzinfo=UTC)),
    (datetime, "4 June 2031 2:30 PM (GMT-05:00)", datetime(2031, 6, 4, 19, 30, tzinfo=UTC)),
    (datetime, "4 June 2031, 14:30 CEST", datetime(2031, 6, 4, 12, 30, tzinfo=UTC)),
    (timedelta, "1½ hours", timedelta(minutes=90)),
    (timedelta, "3/4 hour", timedelta(minutes=45)),
    (timedelta, "1:00:30", timedelta(hours=1, seconds=30)),
]


def test_a_spelling_with_one_reading_needs_no_locale_and_is_sure(copy):
    assert [(x, *copy(kind, x)) for kind, x, _ in SURE] == [
        (x, value, pytest.approx(1, abs=0.01)) for _, x, value in SURE
    ]


@pytest.mark.parametrize(
    ("kind", "spelled", "text", "options", "wanted"),
    [
        (time, "2:30", "{}-4:30 pm", {}, time(14, 30)),
        (time, "11:30", "{} – 1 pm", {}, time(11, 30)),
        (time, "5:00", "9:00 am - {}", {}, time(17)),
        (time, "09:00", "{}-12:00", {}, time(9)),
        (int, "2,000", "1,000-{}", {}, 2000),
        (int, "$2,000", "$1,000–{}", {}, 2000),
        (date, "03/04/2026", "{}", {"locale": "en_US"}, date(2026, 3, 4)),
        (date, "03/04/2026", "{} and 12/25/2026", {"locale": "en-GB"}, date(2026, 4, 3)),
        (date, "03/04/2026", "{} and 12/25/2026", {}, date(2026, 3, 4)),
        (date, "03/04/2026", "25/03/2026, and the month before {}", {}, date(2026, 4, 3)),
        (float, "2.500", "Ziffer 4.1, 4.2 und 4.12: {} Euro, und 17,50 Euro", {}, 2500),
        (float, "1.234", "{}", {"locale": "de_DE.UTF-8"}, 1234),
        (float, "1.234", "{} and 12,50", {}, 1234),
        (float, "1.234", "{} and $12.50, on 25.12.2026", {}, 1.234),
        (float, "1,234", "{} kg at 12,50", {}, 1.234),
        (float, "1,234.5", "{}", {"locale": "de_DE"}, 1234.5),
    ],
)
def test_two_readings_are_settled_by_the_locale_or_the_texts_other_values(
    copy, kind, spelled, text, options, wanted
):
    assert copy(kind, spelled, text, **options) == (wanted, pytest.approx(1, abs=0.01))


@pytest.mark.parametrize(
    ("text", "copy", "odds"),
    [
        ("Day first: {}", "03/04/2026", {"2026-03-04": 0.7, "2026-04-03": 0.3}),
        ("DD/MM/YYYY {}", "03/04/2026", {"2026-04-03": 0.9, "2026-03-04": 0.1}),
        ("Born {}, seen 20/01/2024", "14/03/55", {"1955-03-14": 0.6, "2055-03-14": 0.4}),
        ("Expires {}", "14 Mar 75", {"2075-03-14": 0.8, "1975-03-14": 0.2}),
    ],
)
def test_otherwise_the_model_chooses_and_its_odds_are_the_confidence(minded, text, copy, odds):
    replies = {reply(date, copy): 1000} | {reply(date, x): chance for x, chance in odds.items()}
    result = minded(replies).complete(text.format(copy), schema=one(date))
    day, chance = next(iter(odds.items()))
    assert str(result.value.value) == day
    assert result.confidence["/value"] == pytest.approx(chance, abs=0.01)


def test_one_text_has_one_convention(minded):
    first = '["03/04/2026", '
    llm = minded({first + '"05/06/2026"]': 100, '["2026-03-04", ': 1, first + '"2026-06-05"]': 1})
    days = llm.generate("03/04/2026 to 05/06/2026", schema=list[date])
    assert days == [date(2026, 3, 4), date(2026, 5, 6)]


def test_a_part_that_the_text_lacks_is_a_guess_or_is_not_converted(copy):
    assert copy(datetime, "16 Mar 2026") == (datetime(2026, 3, 16), pytest.approx(0.75))
    assert copy(float, "1.234") == (1.234, pytest.approx(0.75))
    llm = ScriptedLLM([reply(date, "16 March")])
    assert llm.complete("By 16 March", schema=one(date), retries=0).error


@pytest.mark.parametrize("backend", ["auto", "xgrammar", "outlines"])
@pytest.mark.parametrize("bytewise", [False, True])
def test_the_caller_sees_only_standard_json(scripted, backend, bytewise):
    llm = scripted(says(COPIED, bytewise=bytewise), grammar_backend=backend)
    pieces = [*llm.stream(TEXT, schema=Delivery)]
    assert "".join(piece.delta for piece in pieces) == pieces[-1].result.text == STANDARD
    assert {(piece.data or {}).get("units") for piece in pieces} == {None, 23262}
    assert len(pieces) > 4 and llm.extract(TEXT, schema=Delivery).text == STANDARD
    assert not llm.compile(Delivery).accepts(COPIED) and llm.compile(Delivery).accepts(STANDARD)


def test_tags_and_values_beside_verbatim_ones_are_converted(scripted):
    llm = scripted(says(f"It is 23,262: <d>{COPIED}</d> 23,262"))
    tags = StructuralTags([Tag("<d>", Delivery, "</d>")], ["<d>"])
    assert llm.complete(TEXT, schema=tags).text == f"It is 23,262: <d>{STANDARD}</d> 23,262"
    schema = create_model("Copied", __base__=Delivery, note=(Verbatim, ...))
    assert scripted(says(COPIED)).complete(TEXT, schema=schema).text == STANDARD


@pytest.mark.parametrize(
    ("written", "schema", "wanted"),
    [
        ("[1,234]", list[int], [1, 234]),
        ("[1,234]", Annotated[list[int], Field(max_length=1)], [1234]),
        ("[1,234, 5,678]", list[int], [1234, 5678]),
        ("[1, 234, 5]", list[int], [1, 234, 5]),
        ('{"a": 1, "b": 1,234}', dict[str, int], {"a": 1, "b": 1234}),
        ('["1,234", "007"]', list[Annotated[str, Field(pattern=r"^[\d,]+$")]], ["1,234", "007"]),
        ('["007"]', list[Annotated[str, Field(pattern=r"^\d+$")]], ["007"]),
        ('["3 May 2026"]', list[date | str], ["3 May 2026"]),
    ],
)
def test_what_is_valid_as_it_stands_is_not_misread(scripted, written, schema, wanted):
    text = "1,234 and 5,678 and 007, on 3 May 2026"
    assert scripted(says(written)).generate(text, schema=schema) == wanted


def test_a_random_model_keeps_to_bounds_and_patterns_whatever_the_speculation(open_llm):
    schema = {
        "type": "object",
        "properties": {
            "n": {"type": "array", "items": {"type": "integer", "minimum": 900, "maximum": 5000}},
            "day": {"type": "string", "format": "date", "pattern": "^2026-"},
            "at": {"type": "string", "pattern": "^1[0-9]:[0-5][0-9]$"},
        },
        "required": ["n", "day", "at"],
    }
    text = "1,234 or 23,262 or 4.999, on 03/04/2026 or 4 May 2025, at 3 pm or 9.15 pm"
    options = {"schema": schema, "temperature": 1.5, "seed": 1, "n": 24, "retries": 0}
    plain, drafted = (
        open_llm(speculative_config=config).complete(text, **options).samples
        for config in ({"method": "none"}, {"method": "ngram", "adaptive": False})
    )
    assert [(x.token_ids, x.text, x.confidence) for x in plain] == [
        (x.token_ids, x.text, x.confidence) for x in drafted
    ]
    checker = jsonschema.FormatChecker()
    for sample in plain:
        jsonschema.validate(json.loads(sample.text), schema, format_checker=checker)
    assert any(sample.value["at"] == "15:00" for sample in plain)


@pytest.mark.parametrize(
    ("kind", "text", "written"),
    [
        (int, "We sent 66,037 units.", "66"),
        (float, "Balance: 86.20-", "86.20"),
        (float, "Result (1,234.50)", "1234.50"),
        (float, "Raised 2.5 million", "2.5"),
        (float, "3.2 Die Miete beträgt 1.250 Euro", "1.250"),
        (date, "On 25/03/2026 and 03/04/2026", "2026-03-04"),
        (date, "Signed 16 Mar 2026, due in a month", "2026-04-16"),
        (time, "From 2:30-4:30 pm", "02:30:00"),
        (datetime, "4 June 2031 14:30 -0500", "2031-06-04T14:30:00Z"),
        (datetime, "4 June 2031 14:30 ET", "2031-06-04T14:30:00Z"),
        (timedelta, "It takes 90 minutes", "P90D"),
    ],
)
def test_a_standard_form_stands_but_is_not_sure_if_the_text_disagrees(minded, kind, text, written):
    llm = minded({reply(kind, written): 1})
    *_, last = pieces = [*llm.stream(text, schema=one(kind))]
    assert "".join(piece.delta for piece in pieces) == reply(kind, written)
    for result in (last.result, llm.extract(text, schema=one(kind))):
        assert result.text == reply(kind, written) and result.confidence["/value"] <= 0.75


@pytest.mark.parametrize("bytewise", [False, True])
def test_numbers_are_asked_for_as_strings_only_where_the_text_spells_one(scripted, bytewise):
    schema = create_model("Sent", units=(int, ...), boxes=(int | None, ...), note=(str, ...))
    llm = scripted(says('{"units": "66,037", "boxes": "12", "note": "12"}', bytewise=bytewise))
    pieces = [*llm.stream("We sent 66,037 units.", schema=schema)]
    assert "".join(x.delta for x in pieces) == '{"units": 66037, "boxes": 12, "note": "12"}'
    shown = []
    for text in ("We sent 66,037 units.", "We sent 66037 units."):
        llm.complete(text, schema=schema, on_prompt=shown.append, max_tokens=1)
    assert ['"integer"' in prompt for prompt in shown] == [False, True]


@pytest.mark.parametrize(
    ("text", "written", "locale", "wanted"),
    [
        ("วันที่ 16/03/2569", "16/03/2569", None, date(2026, 3, 16)),
        ("Date 16/03/2569", "2569-03-16", "th_TH", date(2026, 3, 16)),
        ("تاریخ: 25 اسفند 1404", "1404-12-25", None, None),
        ("Issued 27/09/1447 AH", "1447-09-27", None, None),
        ("On 15 March 44 BC", "0044-03-15", None, None),
        ("The city fell on 29/05/1453", "29/05/1453", None, date(1453, 5, 29)),
    ],
)
def test_another_calendar_is_converted_or_refused(minded, text, written, locale, wanted):
    result = minded({reply(date, written): 1}).complete(text, schema=one(date), locale=locale)
    assert result.value.value == wanted if wanted else "another calendar" in str(result.error)


def test_numbers_that_the_model_read_as_two_are_left_alone(scripted):
    llm = scripted(says("[101, 102]"))
    assert llm.generate("Rooms 101,102", schema=list[int]) == [101, 102]
    assert len(llm.script.prompts) == 1


def test_a_value_that_the_masks_have_bent_is_not_sure(scripted):
    schema = one(Annotated[int, Field(le=99)])
    bent, meant = (
        scripted(says(reply(int, x), bytewise=True)).complete("How many?", schema=schema)
        for x in ("7.5", "7")
    )
    assert bent.confidence["/value"] < 0.01 and meant.confidence["/value"] > 0.99


@pytest.mark.parametrize(("wanted", "is_sure"), [(b"$", True), (b"~", False)])
def test_a_currency_sign_that_the_masks_refuse_bends_no_amount(scripted, wanted, is_sure):
    def likes(text, vocabulary, prompt):
        usual = says('{"value": 7, "last": true}', bytewise=True)(text, vocabulary, b"")
        return usual | ({wanted: 60} if text.endswith(b'"value": ') else {})

    result = scripted(likes).complete("How much?", schema=one(int))
    assert result.value.value == 7 and (result.confidence["/value"] > 0.9) == is_sure


def test_a_line_break_that_the_masks_refuse_bends_no_value(scripted):
    def likes(text, vocabulary, prompt):
        return (
            {b"\n": 40, b"}": 30} if text.endswith(b"7") else says('{"n": 7')(text, vocabulary, b"")
        )

    result = scripted(likes).complete("?", schema=create_model("Count", n=(int, ...)))
    assert result.value.n == 7 and not result.uncertain()


def test_no_number_runs_on_without_end(scripted):
    def likes(text, vocabulary, prompt):
        return says('{"value": 1.5')(text, vocabulary, prompt) | {b"0": 35, tiny.TURN_END: 0}

    ended = scripted(likes).complete("?", schema=one(Decimal))
    assert ended.value.value == Decimal("1.5") and ended.usage.output_tokens < 60
    llm = scripted(prefers({b"7": 30}))
    with pytest.raises(TruncatedError, match="had not ended"):
        llm.generate("?", schema=one(int))
    assert llm.compile(int).accepts("7" * 300)


def test_an_unknown_locale_is_refused_by_name():
    with pytest.raises(ConfigError, match="klingon"):
        ScriptedLLM([]).generate("?", schema=int, locale="klingon")


def test_formats_are_described_in_words():
    class Stay(BaseModel):
        start: date | None = Field(description="Of the lease.")
        at: datetime

    llm = ScriptedLLM([{"start": None, "at": "2026-01-01T00:00:00"}])
    llm.generate("?", schema=Stay)
    shown = llm.requests[0][0]["content"]
    assert "Of the lease. As YYYY-MM-DD" in shown and "THH:MM:SS" in shown and "\\d" not in shown


CALLS = {
    "python": '(day="16 Mar 2026", units=23,262, total=1,234.50, note="16 Mar 2026")',
    "gemma": '{day:<|"|>16 Mar 2026<|"|>,note:<|"|>16 Mar 2026<|"|>,total:1,234.50,units:23,262}',
    "xml": "".join(
        f"<parameter={name}>\n{value}\n</parameter>\n"
        for name, value in zip(
            Delivery.model_fields, ["16 Mar 2026", "23,262", "1,234.50", "16 Mar 2026"], strict=True
        )
    )
    + "</function>",
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_arguments_of_a_call_are_converted_in_every_format(scripted, name):
    def deliver(day: date, units: int, total: Decimal, note: str): ...

    form = FORMATS[name]
    call = form.opening + form.head("deliver") + CALLS.get(form.syntax, COPIED)
    llm = scripted(says(call + form.tail + form.closing, bytewise=True))
    tokenizer = llm._engine.tokenizer
    tokenizer.abilities = replace(tokenizer.abilities, tool_format=name)
    no_thought = {"chat_template_kwargs": {"reasoning_effort": "none"}}
    history = [{"role": "user", "content": TEXT}, {"role": "user", "content": "Book it."}]
    *_, last = llm.stream(history, tools=[deliver], tool_choice="required", **no_thought)
    assert [each.arguments for each in last.result.tool_calls] == [json.loads(STANDARD)]


@pytest.mark.parametrize("stream", [False, True])
def test_each_http_api_converts_with_no_schema_in_the_prompt(scripted, stream):
    llm = scripted(says('{"value": "03/04/2026", "last": true}', bytewise=True))
    app = create_app(llm._engine, ServerOptions(model_name="tiny", locale="en_GB"))
    form = {"type": "json_schema", "name": "one", "schema": one(date).model_json_schema()}
    messages = [{"role": "user", "content": "On 03/04/2026"}]
    bodies = {
        "chat/completions": {"messages": messages, "guided_json": form["schema"]},
        "responses": {"input": messages, "text": {"format": form}, "store": False},
        "messages": {"messages": messages, "max_tokens": 99, "output_config": {"format": form}},
    }
    for (path, body), (extra, day) in product(
        bodies.items(), [({}, "2026-04-03"), ({"locale": "en_US"}, "2026-03-04")]
    ):
        with TestClient(app, base_url="http://localhost") as http:
            answer = http.post(f"/v1/{path}", json=body | extra | {"stream": stream})
        assert day in answer.text and "03/04" not in answer.text, answer.text


@pytest.mark.parametrize("locale", LOCALES)
def test_a_value_among_others_comes_back_equal_whether_copied_or_converted(minded, locale):
    chance, replies = random.Random(locale), {}
    llm = minded(replies)

    def amount():
        return Decimal(chance.randrange(10 ** chance.randint(3, 8))).scaleb(-2) * chance.choice(
            [1, -1]
        )

    def cases():
        for style in ("standard", "accounting"):
            value, currency = amount(), chance.choice(["USD", "EUR", "CHF", "GBP", "SEK"])
            yield (
                Decimal,
                value,
                numbers.format_currency(value, currency, locale=locale, format_type=style),
            )
        yield float, (value := amount()), numbers.format_decimal(value, locale=locale)
        for style in ("short", "long"):
            count = chance.choice([-1, 1]) * chance.randrange(11, 99) * 10 ** chance.choice([5, 8])
            options = {"format_type": style, "locale": locale, "fraction_digits": 3}
            yield int, count, numbers.format_compact_decimal(count, **options)
        for width in ("short", "medium", "long"):
            day = date(1940, 1, 1) + timedelta(chance.randrange(40_000))
            yield date, day, dates.format_date(day, width, locale)
        clock = time(chance.randrange(24), chance.randrange(60))
        yield time, clock, dates.format_time(clock, "short", locale=locale)

    for kind, value, spelled in cases():
        other = numbers.format_decimal(amount(), locale=locale)
        text = f"Clause 3.2, the month before: {other}; {spelled}; see pages 10-20."
        for copying in (0.7, 0.1):
            replies.clear()
            replies[reply(kind, spelled)] = copying
            replies[reply(kind, value)] = replies.get(reply(kind, value), 0) + 0.95 - copying
            replies[reply(kind, {date: "2011-11-11", time: "11:11:11"}.get(kind, 7))] = 0.05
            for ask in (llm.complete, llm.extract):
                result = ask(text, schema=one(kind), locale=locale)
                assert result.value.value == (float(value) if kind is float else value), spelled


def test_a_decimal_is_a_string_with_all_its_digits_in_the_sdk_and_for_a_client(minded):
    class Sums(BaseModel):
        plain: Decimal
        bounded: Annotated[Decimal, Field(gt=0, decimal_places=2)]
        spelled: Decimal | None

    text, long = "It is $1,275.50.", "1234567890123456.78"
    llm = minded({f'{{"plain": {long}, "bounded": 7.10, "spelled": "$1,275.50"}}': 1})
    wanted = {"plain": long, "bounded": "7.10", "spelled": "1275.50"}
    assert json.loads(llm.complete(text, schema=Sums).text) == wanted
    assert json.loads(llm.extract(text, schema=Sums).text) == wanted
    app = create_app(llm._engine, ServerOptions(model_name="tiny"))
    with TestClient(app, base_url="http://localhost") as http:
        client = openai.OpenAI(base_url="http://localhost/v1", api_key="-", http_client=http)
        messages = [{"role": "user", "content": text}]
        answer = client.chat.completions.parse(
            model="tiny", messages=messages, response_format=Sums
        )
    assert answer.choices[0].message.parsed == Sums(**wanted)


def test_a_string_beside_a_number_is_no_decimal(minded):
    llm = minded({'["1,234", 1.5, "N/A"]': 1})
    assert llm.generate("1,234", schema=list[float | str]) == ["1,234", 1.5, "N/A"]


def test_numbers_whose_bounds_leave_the_same_values_share_a_table(llm):
    fields = {
        f"f{n}": {"type": "number", "maximum": limit} for n, limit in enumerate([9, 1e4, 2e4])
    }
    grammar = llm.compile({"type": "object", "properties": fields})._compiled.grammar
    tables = spellings_in(("1,234.50",), grammar, None, False).tables
    assert sorted("1,234.50" in table.meanings for table in {*tables.values()}) == [False, True]
