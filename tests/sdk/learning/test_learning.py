"""`learn`: its gradients, its forms, its teachers, and going on after an interruption."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema
import numpy as np
import peft
import pytest
import torch
import transformers
from families import FAMILIES
from pydantic import BaseModel

from typedraft import LLM, ConfigError, ModelError, Verbatim, learn
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.short_form import ShortFormat, _layout_of
from typedraft._labels.checking import json_answer
from typedraft._learning import student, training
from typedraft._learning.frozen_layers import AdaptedLinear, FrozenLinear, open_products
from typedraft._learning.teacher_labels import teacher_labels
from typedraft._learning.teachers import KEY_VARIABLE, labelled_by
from typedraft._learning.training_rows import MaskedToken, TrainingRow
from typedraft.testing import ScriptedLLM

import tiny

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ROWS = [(f"{word} {n}", {"ok": word == "red"}) for n in range(20) for word in ("red", "green")]
LESSONS = [
    TrainingRow(
        [5, 6, 7, 8, 9], [MaskedToken(3, 9, None), MaskedToken(4, 11, np.array([4, 11, 12]))]
    ),
    TrainingRow([5, 6, 20, 21], [MaskedToken(3, 30, np.array([12, 30]))]),
]


class Line(BaseModel):
    name: Verbatim
    count: int = 1
    note: str | None = "none"


class Bill(BaseModel):
    lines: list[Line]
    payer: Line | None
    extra: dict[str, int]


@pytest.fixture
def options(model, tmp_path):
    given = {"schema": SCHEMA, "model": model, "system": "Say.", "out": tmp_path / "new"}
    return given | {"progress": False, "learning_rate": 0.01}


def test_learn_teaches_a_model_and_leaves_a_plain_adapter(model, options):
    learned = learn(ROWS, **options)
    assert (learned.trained_rows, learned.held_out_rows, learned.f1_after) == (36, 4, 1)
    assert [*learned.adapter.parent.iterdir()] == [learned.adapter]
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.PeftModel.from_pretrained(base, learned.adapter)
    with LLM(model, adapter=learned.adapter) as llm:
        results = llm.extract(["red 77", "green 78"], schema=SCHEMA, progress=False)
        assert llm._engine.tokenizer.decode(results[0].token_ids) == "[true]"
        with pytest.raises(ConfigError, match=r"4 labelled rows .* about \d+ more"):
            next(llm.extract_each({1: "red"}, schema=SCHEMA, precision=0.95))
    assert [result.value for result in results] == [{"ok": True}, {"ok": False}]
    with pytest.raises(ConfigError, match="exists"):
        learn(ROWS, **options)


def test_an_adapter_that_learnt_on_the_integer_kernels_is_the_same_to_peft(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
    folder = tiny.save_model(tmp_path / "model", dtype=torch.float32, **shape)
    learner = student.Student(folder, "cpu", 4, 0, 5)
    for weight in learner.weights:
        weight.data.normal_(0, 0.3)
    learner.save(tmp_path / "adapter", str(folder))
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(
        torch.tensor([[5, 6]])
    ).logits
    [loss] = learner.losses([TrainingRow([5, 6], [MaskedToken(1, 9, None)])])
    assert loss.item() == pytest.approx(-logits[0, 1].log_softmax(0)[9].item(), abs=0.01)


def test_an_interrupted_run_goes_on_to_the_same_adapter(options, tmp_path, monkeypatch):
    def weights(out):
        return (
            learn(ROWS, **options | {"out": out, "epochs": 2}).adapter / "adapter_model.safetensors"
        ).read_bytes()

    def counted(*arguments):
        steps.append(1)
        if len(steps) == stop:
            raise KeyboardInterrupt
        add(*arguments)

    steps, stop, add = [], 0, training._add_gradients
    monkeypatch.setattr(training, "_add_gradients", counted)
    whole, count = weights(tmp_path / "a"), len(steps)
    steps, stop = [], count - 2
    with pytest.raises(KeyboardInterrupt):
        weights(tmp_path / "b")
    assert not (tmp_path / "b").exists()
    assert weights(tmp_path / "b") == whole and len(steps) == count + 1


@pytest.mark.parametrize("family", ["llama", "granite", "gemma2", "lfm2"])
def test_the_loss_of_packed_rows_is_that_of_transformers_under_the_masks(family, tmp_path):
    folder = tiny.save_model(tmp_path, family, dtype=torch.float32, **FAMILIES[family])
    oracle, wanted = transformers.AutoModelForCausalLM.from_pretrained(folder), 0
    for tokens, choices in LESSONS:
        logits = oracle(torch.tensor([tokens])).logits[0]
        for position, token, allowed in choices:
            among = logits[position] if allowed is None else logits[position, allowed]
            wanted += (among.logsumexp(0) - logits[position, token]).item()
    losses = [*student.Student(folder, "cpu", 4, 0, 5).losses(LESSONS)]
    assert sum(losses).item() == pytest.approx(wanted, rel=2e-3)
    assert len(losses) == (2 if family == "lfm2" else 1)


def test_a_frozen_layer_has_torchs_values_and_gradients():
    if not (products := open_products(torch.device("cpu"))):
        pytest.skip("no integer kernels")
    torch.manual_seed(0)
    layer, x, pull = torch.nn.Linear(96, 160), torch.randn(2, 7, 96), torch.randn(2, 7, 160)
    found = []
    for each in (layer, FrozenLinear(layer, products)):
        y = each(own := x.clone().requires_grad_())
        y.backward(pull)
        found.append((y, own.grad))
    for (exact, ours), most in zip(zip(*found, strict=True), (0.02, 0.08), strict=True):
        assert (exact - ours).norm() / exact.norm() < most


def test_an_adapted_layer_has_the_gradients_of_pefts():
    if not (products := open_products(torch.device("cpu"))):
        pytest.skip("no integer kernels")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"], init_lora_weights=False)
    layer = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(96, 160)))[0]
    x, pull = torch.randn(1, 7, 96, requires_grad=True), torch.randn(1, 7, 160)
    inputs = [x, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    both = (
        torch.autograd.grad(f(x), inputs, pull) for f in (layer, AdaptedLinear(layer, products))
    )
    for exact, ours in zip(*both, strict=True):
        assert (exact - ours).norm() / exact.norm() < 0.08


@pytest.mark.filterwarnings("error::FutureWarning")
def test_long_rows_teach_the_same_from_recomputed_activations(model):
    def gradient(longest):
        learner, passes = student.Student(Path(model), "cpu", 4, 0, longest), []
        layer = learner._model.get_base_model().model.layers[0]
        layer.mlp.register_forward_pre_hook(lambda *_: passes.append(1))
        with training._lanes_of(learner) as lanes:
            training._add_gradients(learner, lanes, LESSONS)
        return torch.cat([weight.grad.flatten() for weight in learner.weights]), len(passes)

    (kept, passes), (recomputed, more_passes) = gradient(5), gradient(5000)
    assert more_passes == 2 * passes and torch.allclose(kept, recomputed, atol=1e-6)


def test_the_short_form_has_no_keys_and_reads_back_whole():
    schema = json.loads(json_answer(Bill).spec.text)
    value = {"lines": [{"name": "tea", "count": 2, "note": None}, {"name": "pie"}], "payer": None}
    value["extra"] = {"a": 1}
    form, layout = ShortFormat(schema), _layout_of(json.dumps(schema))
    written = form.exchange(Labelled("tea pie", json.dumps(value)))[1]
    assert written == '[[["tea", 2, null], ["pie", null, "none"]], null, {"a": 1}]'
    jsonschema.validate(json.loads(written), form.constraint(schema))
    assert Bill(**layout.expanded(json.loads(written))) == Bill(**value)
    assert layout.pointer("/0/1/0") == "/lines/1/name" and layout.pointer("/2/a") == "/extra/a"
    turned = schema | {"properties": dict(reversed(schema["properties"].items()))}
    with pytest.raises(ConfigError, match="another order"):
        ShortFormat.like(schema, turned)


def by_colour(messages):
    return {"ok": "red" in messages[-1]["content"]}


def test_a_student_learns_from_a_teacher_whose_labels_are_kept_and_can_be_corrected(
    options, tmp_path
):
    texts, teacher = [text for text, _ in ROWS], ScriptedLLM([by_colour] * 99)
    learned = learn(unlabelled=texts, teacher=teacher, **options)
    assert (learned.f1_after, learned.agreement, len(teacher.requests)) == (None, 1, 40)
    path = learned.teacher_labels
    path.write_text(path.read_text().replace('"value": {"ok": true}', '"value": {"ok": false}', 1))
    with path.open("a") as file:
        file.write('{"key": "cut by a cra')

    def label(lacking):
        return labelled_by(teacher, None, {}, json_answer(SCHEMA), None, [], lacking)

    taught = teacher_labels(path, [*texts, "red new"], json_answer(SCHEMA), label, progress=False)
    assert len(teacher.requests) == 41
    assert [row.answer for row in taught.corrected.values()] == ['{"ok": false}']


@pytest.fixture
def remote(monkeypatch):
    """A teacher that does what each text says."""
    keys, limited = [], set()

    class Teacher(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text, key = body["messages"][-1]["content"], self.headers["Authorization"]
            keys.append(key)
            content = json.dumps({"ok": key if text == "invalid" else True})
            reply = json.dumps({"choices": [{"message": {"content": content}}]}).encode()
            is_limited = text == "busy" and text not in limited
            limited.add(text)
            self.send_response(429 if is_limited else 401 if text.startswith("refused") else 200)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    monkeypatch.setenv(KEY_VARIABLE, "sk-secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield keys, lambda texts: labelled_by("m", url, {}, json_answer(SCHEMA), None, [], texts)
        server.shutdown()


def test_a_remote_teachers_faults_cost_only_their_rows_and_never_show_its_key(remote, tmp_path):
    keys, label = remote
    path, texts = tmp_path / "labels.jsonl", ["good", "busy", "invalid", "refused"]
    taught = teacher_labels(path, texts, json_answer(SCHEMA), label, progress=False)
    assert ({row.text for row in taught.trusted.values()}, taught.failed) == ({"good", "busy"}, 2)
    assert {*keys} == {"Bearer sk-secret"} and "secret" not in path.read_text()
    refused = [f"refused {n}" for n in range(200)]
    with pytest.raises(ModelError, match="401"):
        teacher_labels(tmp_path / "b.jsonl", refused, json_answer(SCHEMA), label, progress=False)
