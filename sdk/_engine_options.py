"""The options of `LLM`, as keywords and as a file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from typedraft._files.replacing import replacing
from typedraft.decoding.checks import check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import declared
from typedraft.draft_models.config import SpeculativeConfig, read_speculative_config
from typedraft.engine.config import EngineConfig

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
FORMAT, VERSION = "typedraft-config", 1


class EngineOptions(TypedDict, total=False):
    """The fields of `EngineConfig`, for type checkers. A test keeps the two alike."""

    revision: str | None
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    quantization: Literal["int8", "int4"] | None
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32"]
    adapter: str | os.PathLike[str] | None
    adapters: Mapping[str, str | os.PathLike[str]] | None
    device: str
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    block_size: int
    kv_cache_memory_bytes: int | None
    gpu_memory_utilization: float
    enable_prefix_caching: bool
    scheduling_policy: Literal["fcfs", "priority"]
    grammar_backend: Literal["auto", "llguidance", "xgrammar", "outlines"]
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    distributed_executor_backend: Literal["mp", "ray"]
    disaggregated_prefill: bool
    enforce_eager: bool
    trust_remote_code: bool
    speculative_config: SpeculativeConfig | Mapping[str, Any] | None


def default_model(options: Mapping[str, Any] | None = None, of_job: str | None = None) -> str:
    """An adapter goes with its own base, and a job with the default that it began on."""
    if chosen := os.environ.get("TYPEDRAFT_MODEL"):
        return chosen
    adapter, adapters = (options or {}).get("adapter"), (options or {}).get("adapters")
    if adapters and isinstance(adapters, Mapping):
        adapter = next(iter(adapters.values()))
    if isinstance(adapter, str | os.PathLike):
        from typedraft.engine.models.weights.lora import Adapter

        return Adapter(adapter).base or of_job or DEFAULT_MODEL
    return of_job or DEFAULT_MODEL


def engine_config(model: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> EngineConfig:
    check_names("option", options, declared(EngineConfig))
    given = {
        **options,
        "speculative_config": read_speculative_config(options.get("speculative_config")),
    }
    model = default_model(options) if model is None else model
    return EngineConfig(model=model, **given)


def write_config(path: Path, model: str, options: Mapping[str, Any]) -> None:
    content = {"format": FORMAT, "version": VERSION, "model": model, "options": options}
    with replacing(path) as fresh:
        fresh.write_text(json.dumps(content, indent=2) + "\n")


def read_config(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the config {os.fspath(path)!r}: {error}") from error
    match content:
        case {"format": str(name), "version": int(version), **rest} if name == FORMAT:
            if version > VERSION:
                raise ConfigError(f"{os.fspath(path)} is of version {version}. Upgrade typedraft.")
            if isinstance(rest.get("model"), str) and isinstance(rest.get("options"), dict):
                return content["model"], content["options"]
    raise ConfigError(f"{os.fspath(path)} is not a config as `typedraft tune` writes it.")
