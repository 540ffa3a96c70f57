"""The things that a workload can be run against."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import httpx

from typedraft import LLM, Result
from typedraft._interface.calls import (
    REQUEST_OPTIONS,
    collect,
    engine_of,
    lines_of,
    make_plan,
    open_client,
    read_options,
)
from typedraft.bench.workload import Case
from typedraft.decoding.errors import ConfigError, SchemaError

SILENCE_SECONDS = 1800.0


@dataclass(frozen=True)
class Reply:
    text: str | None
    """None if the request failed."""
    tokens: int = 0
    steps: int | None = None
    first_token_seconds: float | None = None
    calls: Sequence[tuple[str, str]] = ()
    """Each call's name, and its arguments as JSON."""


Client: TypeAlias = Callable[[Case], Reply]


def options_of(case: Case) -> Any:
    """Sends each prompt as it is, and once, as a server would."""
    known = REQUEST_OPTIONS.keys() - {"logprobs", "prediction"}
    options = {key: value for key, value in case.request.items() if key in known}
    return {"retries": 0, "describe_schema": False, **options}


def in_process(llm: LLM) -> Client:
    def ask(case: Case) -> Reply:
        try:
            result = llm.complete(case.request["messages"], schema=case.schema, **options_of(case))
        except SchemaError:
            return Reply(None)
        usage, text = result.usage, None if result.error else result.text
        calls = [(call.name, json.dumps(call.arguments)) for call in result.tool_calls]
        return Reply(text, usage.output_tokens, usage.steps, usage.first_token_seconds, calls)

    return ask


def without_masks(llm: LLM) -> Client:
    """The same prompt with no grammar. Calls are read leniently, wherever they are in the text."""

    def ask(case: Case) -> Reply:
        plan = make_plan(engine_of(llm), read_options(None, options_of(case)), case.schema)
        result = collect(replace(plan, constraint=None), case.request["messages"])
        assert isinstance(result, Result)
        calls = []
        for start in re.finditer(r'\{\s*"name"', result.text):
            with contextlib.suppress(ValueError, KeyError):
                call, _ = json.JSONDecoder().raw_decode(result.text, start.start())
                arguments = call["arguments" if "arguments" in call else "parameters"]
                calls.append((call["name"], json.dumps(arguments)))
        usage = result.usage
        return Reply(
            result.text, usage.output_tokens, usage.steps, usage.first_token_seconds, calls
        )

    return ask


def over_http(base_url: str, model: str | None, *, stream: bool = False) -> Client:
    """Only a `stream` shows the time to the first token. The key is `TYPEDRAFT_API_KEY`."""
    http = open_client(base_url, None, SILENCE_SECONDS)
    try:
        models = http.get("/v1/models").raise_for_status()
        name = model or models.json()["data"][0]["id"]
    except (httpx.HTTPError, ValueError, LookupError) as error:
        raise ConfigError(f"No OpenAI-compatible server answers at {base_url}: {error}") from error
    fixed: dict[str, Any] = {"model": name, "temperature": 0}
    fixed |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    def ask(case: Case) -> Reply:
        started = time.perf_counter()
        try:
            with http.stream("POST", "/v1/chat/completions", json=fixed | case.request) as response:
                response.raise_for_status()
                if not stream:
                    return _joined([json.loads(response.read())], "message", None)
                lines = (line[5:] for line in lines_of(response) if line.startswith(b"data:"))
                return _joined((json.loads(x) for x in lines if b"{" in x), "delta", started)
        except (httpx.HTTPStatusError, ValueError, LookupError):
            return Reply(None)
        except httpx.HTTPError as error:
            raise ConfigError(f"The server at {base_url} does not answer: {error}") from error

    return ask


def _joined(chunks: Iterable[Any], part: str, started: float | None) -> Reply:
    text, tokens, first = "", 0, None
    calls: dict[int, tuple[str, str]] = {}
    for chunk in chunks:
        tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        for message in (choice[part] for choice in chunk["choices"][:1]):
            text += message.get("content") or ""
            for position, call in enumerate(message.get("tool_calls") or ()):
                name, arguments = calls.get(index := call.get("index", position), ("", ""))
                more = call["function"]
                calls[index] = name or more["name"], arguments + (more.get("arguments") or "")
        if started and first is None and (text or calls):
            first = time.perf_counter() - started
    return Reply(text, tokens, None, first, list(calls.values()))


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
