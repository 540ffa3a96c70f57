"""`generate`, on a model that is loaded at the first call and then kept."""

# A str is also an iterable of prompts. The overloads take it for one prompt, as the code does.
# mypy: disable-error-code="overload-overlap"

import os
import threading
from collections.abc import Iterable
from typing import Any, Unpack, overload

from typedraft._engine_options import default_model
from typedraft._llm import LLM, Params, Schema, T
from typedraft._requests.options import Options, Prompt

_lock = threading.Lock()
_loaded: dict[tuple[str, int], LLM] = {}


@overload
def generate(
    prompt: Prompt,
    sampling_params: Params = None,
    *,
    schema: Schema[T] = None,
    **options: Unpack[Options],
) -> T: ...
@overload
def generate(
    prompt: Prompt, sampling_params: Params = None, *, schema: object, **options: Unpack[Options]
) -> Any: ...
@overload
def generate(
    prompt: Iterable[Prompt],
    sampling_params: Params = None,
    *,
    schema: Schema[T] = None,
    **options: Unpack[Options],
) -> list[T]: ...
@overload
def generate(
    prompt: Iterable[Prompt],
    sampling_params: Params = None,
    *,
    schema: object,
    **options: Unpack[Options],
) -> list[Any]: ...
def generate(
    prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
) -> Any:
    """`LLM.generate` on the default model, or on the one that `TYPEDRAFT_MODEL` names."""
    with _lock:
        if (key := (default_model(), os.getpid())) not in _loaded:
            _loaded.clear()
            _loaded[key] = LLM()
        llm = _loaded[key]
    return llm.generate(prompt, sampling_params, schema=schema, **options)
