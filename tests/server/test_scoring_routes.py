"""Log probabilities of prompts, and adapters as models, through the official clients."""

import anthropic
import openai
import oracle
import pytest
import torch
import transformers
from oracle import PROMPT, assert_scores_match, save_adapter

import typedraft
from typedraft.cli.main import main

from serving import KEY, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of /v1/completions
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, save_adapter(model, folder)


@pytest.fixture(scope="module")
def server(model, adapted):
    flags = ["--dtype", "float32", "--max-model-len", 200, "--max-num-batched-tokens", 16]
    with serving(model, *flags, "--enable-lora", "--lora-modules", f"own={adapted[0]}") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokens(model):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{model}/tokenizer.json")
    return tokenizer.encode(PROMPT + "<|im_end|>")


def rows_of(module, tokens):
    return module(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, model, tokens, max_tokens, stream):
    rows, text = rows_of(oracle.load(model), tokens), PROMPT + "<|im_end|>"
    for prompt in (text, tokens):
        reply = client.completions.create(
            model="tiny",
            prompt=[prompt] * 2,
            echo=True,
            logprobs=1,
            max_tokens=max_tokens,
            stream=stream,
        )
        choices = [c for part in (reply if stream else [reply]) for c in part.choices if c.index]
        assert "".join(choice.text for choice in choices).startswith(text)
        got = [each for choice in choices for each in choice.logprobs.token_logprobs]
        assert len(got) == len(tokens) + max_tokens and got[0] is None
        wanted = rows[range(len(rows)), tokens[1:]].tolist()
        assert got[1 : len(tokens)] == pytest.approx(wanted, abs=1e-3)
        tops = [max(top.values()) for top in choices[0].logprobs.top_logprobs[1 : len(tokens)]]
        assert tops == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)


def test_an_end_token_has_its_entry_and_a_prompt_may_fill_the_context(client, tokens):
    asked = {"model": "tiny", "echo": True, "logprobs": 0}
    [ended] = client.completions.create(prompt=[5], logit_bias={tokens[-1]: 100}, **asked).choices
    assert ended.logprobs.tokens[1:] == ["<|im_end|>"]
    full = client.completions.create(prompt=[5] * 200, max_tokens=0, **asked)
    assert (full.usage.prompt_tokens, full.usage.completion_tokens) == (200, 0)
    with pytest.raises(openai.BadRequestError, match="context"):
        client.completions.create(prompt=[5] * 201, max_tokens=0, **asked)
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        client.completions.create(model="tiny", prompt="hi", max_tokens=0)


def test_prompt_logprobs_are_vllms(client, adapted, tokens):
    rows, extra = rows_of(adapted[1], tokens), {"extra_body": {"prompt_logprobs": 2}}
    [choice] = client.completions.create(model="own", prompt=tokens, max_tokens=2, **extra).choices
    assert choice.prompt_logprobs[0] is None and PROMPT not in choice.text
    for entry, row, token in zip(choice.prompt_logprobs[1:], rows, tokens[1:], strict=True):
        assert {*map(int, entry)} == {token, *row.topk(2).indices.tolist()}
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert abs(entry[str(token)]["rank"] - 1 - (row > row[token]).sum()) <= 1
    chat = client.chat.completions.create(model="tiny", messages=HI, max_tokens=1, **extra)
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens


def test_an_adapter_is_a_model_in_each_api(server, client):
    assert [each.id for each in client.models.list()] == ["tiny", "own"]
    claude = anthropic.Anthropic(base_url=server.url, api_key=KEY)
    texts = set()
    for name in ("tiny", "own"):
        chat = client.chat.completions.create(model=name, messages=HI, max_tokens=16, temperature=0)
        response = client.responses.create(
            model=name, input=HI, max_output_tokens=16, temperature=0
        )
        message = claude.messages.create(
            model=name, messages=HI, max_tokens=16, extra_body={"temperature": 0}
        )
        assert chat.model == response.model == message.model == name
        texts |= {chat.choices[0].message.content, response.output_text, message.content[0].text}
    assert len(texts) == 2
    with pytest.raises(openai.NotFoundError, match="'tiny', 'own', not 'other'"):
        client.chat.completions.create(model="other", messages=HI)


def test_connect_scores_and_picks_adapters(server, model, adapted):
    with typedraft.connect(server.url, api_key=KEY) as remote:
        assert_scores_match(remote, model, 1e-3)
        assert_scores_match(remote, model, 1e-3, adapted[1], adapter="own")
        with pytest.raises(typedraft.ConfigError, match="has 'own'"):
            remote.generate("hi", adapter="other")


@pytest.mark.parametrize("modules", [["a=x", "a=y"], ['{"name": "tiny", "path": "x"}']])
def test_two_of_one_name_are_refused(model, capsys, modules):
    assert main(["serve", str(model), "--served-model-name", "tiny", "--lora-modules", *modules])
    assert "have the name" in capsys.readouterr().err


def test_an_echoed_tokens_offset_is_its_place_in_the_text(client):
    text = "Łódź 🚢 the fox"
    [choice] = client.completions.create(
        model="tiny", prompt=text, echo=True, logprobs=0, max_tokens=0
    ).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert text[offsets[-1] :] == tokens[-1] and len(tokens) > len(text) // 2


def test_a_reply_with_too_many_log_probabilities_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="entries"):
        client.completions.create(
            model="tiny", prompt="~" * 190, n=100, max_tokens=1, extra_body={"prompt_logprobs": 20}
        )
