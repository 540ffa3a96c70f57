"""The things that a workload can be run against."""

import json
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from typedraft._llm import LLM
from typedraft.bench.workload import Case
from typedraft.decoding.errors import ConfigError, SchemaError
from typedraft.decoding.params import SamplingParams


@dataclass(frozen=True)
class Reply:
    text: str | None
    """None if the request failed."""
    tokens: int = 0
    steps: int | None = None
    decode_seconds: float | None = None
    """From the first token to the last."""


Client: TypeAlias = Callable[[Case], Reply]


def in_process(llm: LLM) -> Client:
    """Sends each prompt as it is, and once, as a server would."""
    known = {field.name for field in fields(SamplingParams)}

    def ask(case: Case) -> Reply:
        options = {key: value for key, value in case.request.items() if key in known}
        params = SamplingParams(**{"retries": 0, **options})
        try:
            result = llm.complete(
                case.request["messages"], params, schema=case.schema, describe_schema=False
            )
        except SchemaError:
            return Reply(None)
        usage = result.usage
        decode_seconds = usage.total_seconds - usage.first_token_seconds
        text = None if result.error else result.text
        return Reply(text, usage.output_tokens, usage.steps, decode_seconds)

    return ask


def over_http(base_url: str, model: str | None) -> Client:
    base = base_url.rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise ConfigError(f"--base-url must start with http:// or https://, not {base_url!r}.")

    def call(path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{base}/v1/{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=1800) as response:
            return json.load(response)

    try:
        name = model or call("models")["data"][0]["id"]
    except (OSError, ValueError, LookupError) as error:
        raise ConfigError(f"No OpenAI-compatible server answers at {base}/v1: {error}") from error

    def ask(case: Case) -> Reply:
        try:
            reply = call("chat/completions", {"model": name, "temperature": 0, **case.request})
            tokens = reply.get("usage", {}).get("completion_tokens", 0)
            return Reply(reply["choices"][0]["message"]["content"], tokens)
        except (urllib.error.HTTPError, ValueError, LookupError):
            return Reply(None)
        except OSError as error:
            raise ConfigError(f"The server at {base} does not answer: {error}") from error

    return ask


def with_transformers(name: str) -> Client:
    """The usual way without typedraft: `generate` in float32, under xgrammar's logits processor."""
    import torch
    import xgrammar
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from xgrammar.contrib.hf import LogitsProcessor

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    )

    def ask(case: Case) -> Reply:
        inputs = tokenizer.apply_chat_template(
            case.request["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        schemas = [] if case.schema is None else [case.schema]
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=case.request.get("max_tokens", 512),
            logits_processor=[LogitsProcessor(compiler.compile_json_schema(s)) for s in schemas],
        )[0, inputs["input_ids"].shape[1] :]
        return Reply(tokenizer.decode(output, skip_special_tokens=True), len(output), len(output))

    return ask
