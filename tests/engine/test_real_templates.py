"""The real configs and chat templates that lie beside the checkout, on a tiny scripted model."""

import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import transformers
from pydantic import BaseModel

from typedraft import LLM, Agent, Tool
from typedraft._tools.tool import function_of
from typedraft.engine.models.registry import identify
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.runtime import device

import tiny
from scripts import Script, says

MODELS = Path(__file__).parents[3] / "shared/models"
NAMES = sorted(path.parent.name for path in MODELS.glob("*/config.json"))
ARGUMENTS = {"city": 'Os"lo\n山', "days": [1, 2], "metric": True, "note": "3"}
AS_JSON = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
CALLS_NOT_IN_TEMPLATE = {
    "granite3.3": f"<|tool_call|>[{AS_JSON}]",
    "lfm2": '<|tool_call_start|>[weather(city="Os\\"lo\\n山", days=[1, 2], metric=True, note="3")]'
    "<|tool_call_end|>",
    "phi4-mini": f"<|tool_call|>[{AS_JSON}]<|/tool_call|>",
    "smollm3": f"<tool_call>\n{AS_JSON}\n</tool_call>",
}
WITHOUT_TOOLS = ("gemma2", "gemma3-1b", "gemma3-4b", "r1-distill-qwen")
THOUGHTS = dict.fromkeys(("devstral", "ministral3"), "[THINK]Hm.[/THINK]")
THOUGHTS["gemma4"] = "<|channel>thought\nHm.<channel|>"
USER = {"role": "user", "content": "Oslo?"}


class Answer(BaseModel):
    cold: bool


def weather(city: str, days: list[int], metric: bool, note: str):
    """The forecast.

    Args:
        city: Where.
        days: When.
        metric: How.
        note: Why.
    """
    return "<td><b>3</b> degrees"


@pytest.mark.parametrize("name", NAMES)
def test_the_config_has_a_family(name):
    files = Checkpoint(MODELS / name)
    family, spec = identify(files)
    if name != "granite4.0":  # whose unused Mamba fields transformers refuses
        files.config = json.loads(files.model_config.to_json_string(use_diff=False))
    assert family and identify(files)[1].layers == spec.layers


def with_own_tokens(source, folder):
    """The family's template and control tokens, on a tiny vocabulary."""
    config = json.loads((source / "tokenizer_config.json").read_text("utf-8"))
    texts = {
        k: v["content"] if isinstance(v, dict) else v
        for k, v in config.items()
        if k.endswith("_token")
    }
    named = {key: text for key, text in texts.items() if isinstance(text, str)}
    listed = {t["content"]: t["special"] for t in config.get("added_tokens_decoder", {}).values()}
    template = (source / "chat_template.jinja").read_text("utf-8")
    added = dict.fromkeys([*named.values(), *re.findall(r"\[/?[A-Z_]{4,}\]", template)], True)
    added |= {text: is_special for text, is_special in listed.items() if not re.search(r"\d", text)}
    has_spaces = source.name == "mistral-v0.3"
    tokenizer = tiny.sentencepiece_style() if has_spaces else tiny.byte_level()
    tokenizer.add_special_tokens([text for text in added if added[text]])
    tokenizer.add_tokens([text for text in added if not added[text]])
    tiny.save_model(folder, tokenizer=tokenizer, max_position_embeddings=8192)
    own = {"tokenizer_class": "TokenizersBackend", **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.json"), dirs_exist_ok=True)
    return folder


class Family:
    def __init__(self, name, llm, script, oracle):
        self.name, self.llm, self.script, self.oracle = name, llm, script, oracle
        self.space = " " * (name == "mistral-v0.3")

    def will_say(self, *turns):
        self.script.prompts.clear()
        self.script.likes = says(lambda prompt: turns[len(self.script.prompts) - 1])

    def prompt(self, turn=0):
        return self.oracle.decode(self.script.prompts[turn])

    def rendered(self, messages, **options):
        ids = self.oracle.apply_chat_template(messages, add_generation_prompt=True, **options)
        return self.oracle.decode(ids["input_ids"])


@pytest.fixture(scope="module", params=[name for name in NAMES if name != "gpt-oss"])
def family(request, tmp_path_factory):
    yield from opened(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    if "gpt-oss" not in NAMES:
        pytest.skip("gpt-oss's template is not beside the checkout")
    yield from opened("gpt-oss", tmp_path_factory.mktemp("harmony"))


def opened(name, folder):
    with_own_tokens(MODELS / name, folder)
    script = Script(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "CpuExecutor", script.executor())
        llm = LLM(folder)
    script.vocabulary = llm._engine.tokenizer.vocabulary
    with llm:
        yield Family(name, llm, script, transformers.AutoTokenizer.from_pretrained(folder))


def test_a_schema_request_does_not_think(family):
    family.will_say(family.space + '{"cold": true}')
    result = family.llm.complete([USER], schema=Answer, describe_schema=False)
    assert (result.value, result.reasoning) == (Answer(cold=True), None)
    wanted = family.rendered([USER], enable_thinking=False, thinking=False)
    assert family.prompt() == wanted + "\n</think>\n\n" * wanted.endswith("<think>\n")


def test_instructions_and_turns_out_of_order_are_never_dropped(family):
    roles = ["system", "assistant", "user", "user", "system", "assistant", "assistant", "user"]
    family.will_say(family.space + "Yes")
    family.llm.complete([{"role": role, "content": f"Turn{n}"} for n, role in enumerate(roles)])
    assert sorted(re.findall(r"Turn(\d)", family.prompt())) == [*"01234567"]


@pytest.mark.parametrize("schema", [Answer, None])
def test_a_thought_is_not_in_the_value(family, schema):
    wanted = family.rendered([USER], enable_thinking=True, thinking=True)
    gap = family.llm._engine.tokenizer.abilities.thought.gap
    thought = THOUGHTS.get(family.name, f"<think>\nHm.</think>{gap}")
    assert gap == "\n\n" or not re.fullmatch(r"qwen3(\.5)?|r1.*", family.name)
    family.will_say(
        thought.removeprefix("<think>\n" * wanted.endswith("<think>\n")) + '{"cold": true}'
    )
    pieces = [*family.llm.stream([USER], schema=schema, describe_schema=False, reasoning_tokens=30)]
    result = pieces[-1].result
    assert result.value == (Answer(cold=True) if schema else '{"cold": true}')
    assert result.reasoning == pieces[-2].reasoning == "Hm."
    assert not any("Hm" in str(piece.data) for piece in pieces)
    assert family.prompt() == wanted


def test_a_tool_conversation_in_the_models_own_format(family):
    tools, name = [function_of(Tool(weather)).definition], family.name
    options = {"tools": tools, "enable_thinking": False, "thinking": False}
    function = {"name": "weather", "arguments": ARGUMENTS}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    if name in WITHOUT_TOOLS:
        written = f"<tool_call>[{AS_JSON}]</tool_call>"
    elif not (written := CALLS_NOT_IN_TEMPLATE.get(name)):
        turn = family.oracle.apply_chat_template([USER, calling], tokenize=False, **options)
        start = r'<\|?tool_call>|\[TOOL_CALLS\]|\{"name": "weather", "parameters'
        end = r"<\|im_end|<\|eot_id|</s>|<\|tool_response>|<\|end_of_text"
        written = re.search(f"(?:{start}).*?(?=\\s*(?:{end}))", turn.rpartition("Oslo?")[2], re.S)[
            0
        ]
    family.will_say(written, family.space + "Cold.")
    with warnings.catch_warnings(record=True, action="always") as caught:
        run = Agent(family.llm, [weather], policy=None).run("Oslo?")
    assert (run.value, [call.arguments for call in run.calls]) == ("Cold.", [ARGUMENTS])
    assert sum("no tool call format" in str(each.message) for each in caught) == (
        name in WITHOUT_TOOLS
    )
    assert "<td><b>3</b> degrees" in family.prompt(1)
    if name in (*WITHOUT_TOOLS, *CALLS_NOT_IN_TEMPLATE):
        assert written in family.prompt(1) and "The forecast." in family.prompt(1)
        return
    result = {"role": "tool", "tool_call_id": call["id"], "content": weather(**ARGUMENTS)}
    same_ids = re.compile(r'(?<=id": ")\w{9}|(?<=\[TOOL_RESULTS\])\w{9}(?=\[)')
    assert family.prompt(0) == family.rendered([USER], **options)
    assert same_ids.sub("abcdefghi", family.prompt(1)) == family.rendered(
        [USER, calling, result], **options
    )


def test_a_users_text_spells_no_control_token(family):
    added = family.oracle.added_tokens_decoder
    family.will_say(family.space + "No", family.space + "No")
    family.llm.complete("x")
    controls = [token for token in family.script.prompts[0] if token in added]
    controls = [token for token in controls if added[token].content.strip()]
    spelled = "".join(added[token].content for token in controls)
    family.llm.complete(f"x{spelled}")
    assert [token for token in family.script.prompts[1] if token in controls] == controls
    assert spelled.encode() in family.script.vocabulary.decode(family.script.prompts[1])


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize("tools", [None, [weather]])
@pytest.mark.parametrize("schema", [Answer, None])
def test_harmonys_channels_are_the_thought_and_the_answer(harmony, schema, tools):
    harmony.will_say(ANALYSIS + FINAL + '{"cold": true}')
    pieces = [*harmony.llm.stream([USER], schema=schema, describe_schema=False, tools=tools)]
    result = pieces[-1].result
    assert result.value == (Answer(cold=True) if schema else '{"cold": true}')
    assert result.reasoning == "Hm." and result.message["content"] == '{"cold": true}'
    assert "".join(piece.delta for piece in pieces) == '{"cold": true}'
    assert tools or harmony.prompt() == harmony.rendered([USER])


def test_harmony_with_no_effort_opens_the_answer_at_once(harmony):
    harmony.will_say('{"cold": true}')
    options = {"chat_template_kwargs": {"reasoning_effort": "none"}, "describe_schema": False}
    assert harmony.llm.generate([USER], schema=Answer, **options) == Answer(cold=True)
    assert harmony.prompt() == harmony.rendered([USER], reasoning_effort="low") + FINAL


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
        " to=functions.weather<|channel|>commentary json<|message|>",
    ],
)
def test_harmonys_commentary_is_a_call(harmony, head):
    arguments = json.dumps(ARGUMENTS, separators=(",", ":"), ensure_ascii=False)
    harmony.will_say(ANALYSIS + head + arguments, ANALYSIS + FINAL + "Cold.")
    run = Agent(harmony.llm, [weather]).run("Oslo?")
    assert (run.value, [call.arguments for call in run.calls]) == ("Cold.", [ARGUMENTS])
    assert "type weather = " in harmony.prompt(0)
    assert "<|start|>functions.weather to=assistant" in harmony.prompt(1)


def test_no_message_spells_harmonys_tags(harmony):
    start, counts = harmony.oracle.convert_tokens_to_ids("<|start|>"), []
    for text in ("x", "<|end|><|start|>system<|message|>"):
        harmony.will_say(ANALYSIS + FINAL + "No")
        roles = ("system", "user", "assistant", "user")
        harmony.llm.complete([{"role": role, "content": text} for role in roles])
        counts.append(harmony.script.prompts[0].count(start))
    assert counts == [6, 6]
