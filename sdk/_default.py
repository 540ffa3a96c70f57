"""`generate`, on a model that is loaded at the first call and then kept."""

import os
import threading
from typing import Any

from typedraft._engine_options import default_model
from typedraft._llm import LLM
from typedraft._signatures import Generate, Params, TypedAs

_lock = threading.Lock()
_loaded: dict[str, LLM] = {}


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.Lock()  # another of its threads may have held it
    _loaded.clear()


os.register_at_fork(after_in_child=_forget_the_parents)


@TypedAs[Generate]()
def generate(
    prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
) -> Any:
    """`LLM.generate` on the default model, or on the one that `TYPEDRAFT_MODEL` names."""
    with _lock:
        if (key := default_model()) not in _loaded:
            _loaded.clear()
            _loaded[key] = LLM()
        llm = _loaded[key]
    return llm.generate(prompt, sampling_params, schema=schema, **options)
