"""Models that label texts for a student: a local one, or one behind OpenAI's API."""

import contextlib
import json
import os
import re
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice
from typing import Any

import httpx

from typedraft._calls.prompts.describe import describe
from typedraft._extraction.labelled import Labelled, labelled
from typedraft._jobs.checkpoint import Row
from typedraft._jobs.rows import as_row
from typedraft._llm import LLM
from typedraft._remote.http import open_client
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.constraint import Constraint
from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.verbatim import VERBATIM

KEY_VARIABLE = "TYPEDRAFT_TEACHER_API_KEY"
AT_ONCE, TRIES, LONGEST_WAIT, SHOWN_EXAMPLES = 4, 5, 60.0, 16
Rows = Generator[Row, None, None]
"""Each is as in a job's output, under its text's key."""


def labelled_by(
    teacher: LLM | str | os.PathLike[str] | None,
    url: str | None,
    engine_options: Mapping[str, Any],
    answer: CompiledSchema,
    system: str | None,
    examples: Sequence[Labelled],
    texts: Mapping[str, str],
) -> Rows:
    if isinstance(teacher, LLM):
        yield from _local_labels(teacher, texts, answer, system, examples)
        return
    name = None if teacher is None else os.fspath(teacher)
    if name and name.startswith(("http://", "https://")):
        url, name = name, None
    if url:
        yield from _remote_labels(url, name, texts, answer, system, examples)
    else:
        with LLM(name, **engine_options) as llm:
            yield from _local_labels(llm, texts, answer, system, examples)


def _local_labels(
    llm: LLM,
    texts: Mapping[str, str],
    answer: CompiledSchema,
    system: str | None,
    examples: Sequence[Labelled],
) -> Rows:
    shown = [(row.text, json.loads(row.answer)) for row in examples]
    results = llm.extract_each(texts, schema=Constraint(answer), system=system, examples=shown)
    with contextlib.closing(results):
        yield from (as_row(key, result, is_json=True) for key, result in results)


def _remote_labels(
    url: str,
    model: str | None,
    texts: Mapping[str, str],
    answer: CompiledSchema,
    system: str | None,
    examples: Sequence[Labelled],
) -> Rows:
    """Errors give only a status, since a server's message may quote the key."""
    assert isinstance(answer.spec, JsonSchema)
    instructions = "\n\n".join(filter(None, [system, describe(answer.spec)[0]]))
    opening = [{"role": "system", "content": instructions}]
    for row in islice(examples, SHOWN_EXAMPLES):
        opening += [
            {"role": "user", "content": row.text},
            {"role": "assistant", "content": row.answer},
        ]
    schema = json.loads(answer.spec.text, object_hook=_without_own_format)

    def reply_to(text: str) -> Any:
        """A server may refuse a strict schema that has optional fields, or any temperature."""
        body = {"model": model, "messages": [*opening, {"role": "user", "content": text}]}
        with contextlib.suppress(_BadRequestError):
            return _posted(client, body | _shape(schema, strict=True) | {"temperature": 0})
        with contextlib.suppress(_BadRequestError):
            return _posted(client, body | _shape(schema, strict=False) | {"temperature": 0})
        return _posted(client, body | _shape(schema, strict=False))

    def label(key: str, text: str) -> Row:
        try:
            message = reply_to(text)["choices"][0]["message"]
            if refusal := message.get("refusal"):
                raise ModelError(f"The teacher refused: {refusal}")
            written = json.loads(message["content"])
            value = json.loads(labelled("The label", (text, written), answer).answer)
        except (ConfigError, ModelError) as error:
            return {"key": key, "error": str(error).replace(secret or "\0", "***")}
        except (ValueError, LookupError, TypeError, AttributeError):
            return {"key": key, "error": "The teacher's reply holds no JSON value."}
        return {"key": key, "value": value}

    secret = os.environ.get(KEY_VARIABLE, "").strip()
    with open_client(url, None, 300.0) as client:
        # A path that names a version, such as /v1beta/openai, is the API's whole base.
        has_version = re.search(r"/v\d", httpx.URL(url).path)
        client.base_url = httpx.URL(url) if has_version else client.base_url.join("v1")
        client.headers.pop("Authorization", None)  # that key is for the user's own servers
        if secret:
            if not (secret.isascii() and secret.isprintable()):
                raise ConfigError(f"{KEY_VARIABLE} holds a character that no key has.")
            client.headers["Authorization"] = f"Bearer {secret}"
        model = model or _only_model(client)
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            for done in as_completed([pool.submit(label, *each) for each in texts.items()]):
                yield done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class _BadRequestError(ModelError):
    pass


def _shape(schema: Any, *, strict: bool) -> dict[str, Any]:
    described = {"name": "record", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _posted(client: httpx.Client, body: Mapping[str, Any]) -> Any:
    for attempt in range(TRIES):
        wait = 0.5 * 2**attempt
        try:
            response = client.post("chat/completions", content=json.dumps(body), headers=_JSON)
        except httpx.HTTPError as error:
            cause = f"cannot be reached ({type(error).__name__})"
        else:
            if response.is_success:
                return response.json()
            cause = f"answered with status {response.status_code}"
            if response.status_code in (400, 422):
                raise _BadRequestError(f"The teacher {cause}.")
            if response.status_code not in (408, 429) and not response.is_server_error:
                break
            with contextlib.suppress(KeyError, ValueError):
                wait = max(0.0, float(response.headers["Retry-After"]))
        time.sleep(min(wait, LONGEST_WAIT) * (attempt + 1 < TRIES))
    raise ModelError(f"The teacher {cause}.")


_JSON = {"Content-Type": "application/json"}


def _only_model(client: httpx.Client) -> str:
    try:
        [model] = client.get("models").raise_for_status().json()["data"]
        return str(model["id"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        raise ConfigError(
            "The teacher's server does not list exactly one model. Check its URL and "
            f"{KEY_VARIABLE}, or name a model (--teacher NAME --teacher-url URL)."
        ) from None


def _without_own_format(level: dict[str, Any]) -> dict[str, Any]:
    return {key: rule for key, rule in level.items() if (key, rule) != ("format", VERBATIM)}
