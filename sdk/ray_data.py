"""Bulk extraction as a stage of a Ray Data pipeline."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from typedraft._calls.options import Options, read_options
from typedraft._engine_options import engine_config
from typedraft._jobs.job import Job
from typedraft._jobs.rows import as_row, completed, plan_rows
from typedraft._llm import LLM, engine_of
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError

__all__ = ["extract"]

ADDED = ("value", "error", "confidence")


def extract(
    dataset: Any,
    column: str,
    *,
    schema: object = None,
    paths: bool = False,
    model: str | None = None,
    engine_options: Mapping[str, Any] | None = None,
    replicas: int = 1,
    cpus: float = 1,
    gpus: float = 0,
    batch_size: int = 256,
    **options: Unpack[Options],
) -> Any:
    """The `ray.data.Dataset` with `value`, `confidence` and `sources` added as JSON text, or else
    `error`.

    The column holds texts, or with `paths`, the names of documents. With no `schema`, they are
    prompts.

    Each of the `replicas` actors loads the model once, and gets `cpus` and `gpus`.
    """
    from ray.data import ActorPoolStrategy

    check_int("replicas", replicas, 1)
    config = engine_config(model, engine_options or {}).with_absolute_paths()
    model, absolute = (
        str(config.model),
        {"adapter": config.adapter, "speculative_config": config.speculative_config},
    )
    read_options(None, options)
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(
            column,
            paths,
            schema,
            model,
            {**(engine_options or {}), **absolute},
            options,
        ),
        compute=ActorPoolStrategy(size=replicas),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=cpus,
        num_gpus=gpus,
    )


class _Stage:
    def __init__(
        self, column: str, paths: bool, schema: Any, model: str, engine_options: Any, options: Any
    ) -> None:
        self._column, self._paths, self._llm = column, paths, LLM(model, **engine_options)
        engine, settings = engine_of(self._llm), read_options(None, options)
        self._job = None if schema is None else Job(engine, settings, schema)
        self._plan = self._job.plan if self._job else plan_rows(engine, settings, None)

    def __call__(self, table: Any) -> Any:
        import pyarrow

        added = (*ADDED, "sources") if self._job else ADDED
        if self._column not in table.column_names or set(added) & set(table.column_names):
            raise ConfigError(
                f"The dataset needs the column {self._column!r}, and none of {added}. "
                f"It has {table.column_names}."
            )
        texts = enumerate(
            Path(x) if self._paths and x else x for x in table[self._column].to_pylist()
        )
        results = dict(
            self._job.run(texts, None) if self._job else completed(self._plan, texts, None)
        )
        is_json = bool(self._plan.answer and self._plan.answer.is_json)
        rows = [as_row(index, results[index], is_json=is_json) for index in range(len(table))]
        for name in added:
            encode = str if name == "error" else json.dumps
            cells = [encode(row[name]) if name in row else None for row in rows]
            table = table.append_column(name, pyarrow.array(cells, pyarrow.string()))
        return table
