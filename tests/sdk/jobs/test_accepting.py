"""Jobs with a stated precision, with a larger model, and as tables."""

import contextlib
import datetime
import json
import random

import pytest
from pydantic import BaseModel

import typedraft
from typedraft import ConfigError, Verbatim
from typedraft._extraction.precision import Trial, threshold_for
from typedraft._jobs.checkpoint import digest
from typedraft.testing import ScriptedLLM


class Name(BaseModel):
    name: str


def first_word(messages):
    """A word that does not stand in the text makes a row unsure."""
    text = messages[-1]["content"]
    return {"name": "Nobody" if "?" in text else text.split()[0]}


def test_59_right_values_are_the_fewest_that_prove_95_percent():
    assert threshold_for([Trial(0.8, 1, 1)] * 59, 0.95) == 0.8
    with pytest.raises(ConfigError, match=r"58 labelled rows .* about [1-3] more"):
        threshold_for([Trial(0.8, 1, 1)] * 58, 0.95)
    with pytest.raises(ConfigError, match="wrong too often"):
        threshold_for([Trial(0.8, 1, 2)] * 500, 0.95)


def test_the_promise_holds_on_rows_to_come():
    """Rows are right as often as their confidence says, so those above t are at (1 + t) / 2."""
    chance, kept = random.Random(0), []
    for _ in range(100):
        confidences = (1 - chance.random() * 0.5 for _ in range(400))
        trials = [Trial(p, int(chance.random() < p), 1) for p in confidences]
        with contextlib.suppress(ConfigError):
            kept.append((1 + threshold_for(trials, 0.8)) / 2)
    assert sum(precision >= 0.8 for precision in kept) >= 92 and sum(kept) / len(kept) < 0.87


def test_unsure_rows_are_held_and_go_to_the_larger_model_in_a_job_that_resumes(tmp_path):
    class Lap(BaseModel):
        lap: int

    def last_number(messages):
        """A number that does not stand in the text makes a row unsure."""
        text = messages[-1]["content"]
        return {"lap": 999 if "?" in text else int(text.split()[-1])}

    labels = [(f"Ada ran {n}", {"lap": n}) for n in range(40)]
    labels += [(f"Bo ran? {n}", {"lap": n}) for n in range(40)]
    texts = {"sure": "Cy ran 7", "unsure": "Di ran? 8"}

    def run(**changed):
        run.larger = ScriptedLLM([{"lap": 9}])
        options = {"precision": 0.8, "labels": labels, "escalate_to": run.larger} | changed
        small = ScriptedLLM([last_number] * 99)
        return dict(small.extract_each(texts, schema=Lap, checkpoint=tmp_path / "job", **options))

    results = run()
    assert [(x.value.lap, x.accepted) for x in results.values()] == [(7, True), (9, False)]
    assert len(run.larger.requests) == 1
    rows = [*map(json.loads, (tmp_path / "job").read_text().splitlines())][1:]
    assert [(row["value"]["lap"], row["model"]) for row in rows] == [(7, "script"), (9, "script")]
    assert run() == {} and not run.larger.requests
    with pytest.raises(ConfigError, match="larger model"):
        run(escalate_to=None)


def test_labels_that_are_examples_too_prove_nothing():
    rows = [(f"Ada{n} ran", {"name": f"Ada{n}"}) for n in range(80)]
    options = {"schema": Name, "precision": 0.8, "labels": rows, "examples": rows}
    with pytest.raises(ConfigError, match="0 labelled rows"):
        next(ScriptedLLM([first_word] * 999).extract_each({1: "Cy"}, **options))


def test_results_become_a_table():
    class Line(BaseModel):
        name: Verbatim

    class Bill(BaseModel):
        day: datetime.date
        lines: list[Line]

    reply = {"day": "2031-02-03", "lines": [{"name": "tea"}, {"name": "pie"}]}
    texts = {"a": "tea and pie on 2031-02-03", "b": " "}
    results = dict(ScriptedLLM([reply]).extract_each(texts, schema=Bill))
    table = typedraft.to_pandas(results)
    assert table.loc["a", "day"] == datetime.date(2031, 2, 3) and "empty" in table.loc["b", "error"]
    assert [*typedraft.to_pandas(results, each="lines").loc["a", "lines.name"]] == ["tea", "pie"]


def test_a_precision_that_is_just_missed_is_seldom_promised():
    chance, promised = random.Random(0), 0
    for _ in range(300):
        trials = [Trial(chance.random(), int(chance.random() < 0.899), 1) for _ in range(600)]
        with contextlib.suppress(ConfigError):
            promised += threshold_for(trials, 0.9) >= 0
    assert promised <= 0.06 * 300


def test_a_job_whose_threshold_an_earlier_test_chose_resumes_at_the_same_precision(tmp_path):
    labels = [(f"Ada{n} ran", {"name": f"Ada{n}"}) for n in range(40)]

    def run(pairs, precision):
        options = {"checkpoint": tmp_path / "job", "precision": precision, "labels": labels}
        job = ScriptedLLM([first_word] * 30).extract_each(pairs, schema=Name, **options)
        return [key for key, _ in job]

    run({1: "Bob ran"}, 0.8)
    stored = (tmp_path / "job").read_text()
    earlier = stored.replace('"precision": 0.8', f'"precision": "{digest([0.8, 0.9731])}"')
    assert earlier != stored and (tmp_path / "job").write_text(earlier)
    assert run({1: "Bob ran", 2: "Cy ran"}, 0.8) == [2]
    with pytest.raises(ConfigError, match="differs in its precision"):
        run({1: "Bob ran"}, 0.7)
