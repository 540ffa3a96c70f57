"""Bulk extraction as a stage of a Ray Data pipeline."""

import json
from collections.abc import Mapping
from typing import Any, Unpack

from typedraft._bulk.rows import as_row, plan_rows, run_rows
from typedraft._engine_options import engine_config
from typedraft._llm import LLM, engine_of
from typedraft._requests.options import Options, read_options
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError

__all__ = ["extract"]

ADDED = ("value", "error", "confidence")


def extract(
    dataset: Any,
    column: str,
    *,
    schema: object = None,
    model: str | None = None,
    engine_options: Mapping[str, Any] | None = None,
    replicas: int = 1,
    cpus: float = 1,
    gpus: float = 0,
    batch_size: int = 256,
    **options: Unpack[Options],
) -> Any:
    """The `ray.data.Dataset` with `value` and `confidence` added as JSON text, or else `error`.

    Each of the `replicas` actors loads the model once, and gets `cpus` and `gpus`.
    """
    from ray.data import ActorPoolStrategy

    check_int("replicas", replicas, 1)
    config = engine_config(model, engine_options or {}).with_absolute_paths()
    model, paths = (
        str(config.model),
        {"adapter": config.adapter, "speculative_config": config.speculative_config},
    )
    read_options(None, options)
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(column, schema, model, {**(engine_options or {}), **paths}, options),
        compute=ActorPoolStrategy(size=replicas),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=cpus,
        num_gpus=gpus,
    )


class _Stage:
    def __init__(
        self, column: str, schema: Any, model: str, engine_options: Any, options: Any
    ) -> None:
        self._column, self._llm = column, LLM(model, **engine_options)
        self._plan = plan_rows(engine_of(self._llm), read_options(None, options), schema)

    def __call__(self, table: Any) -> Any:
        import pyarrow

        added = (
            (*ADDED, "sources") if self._plan.answer and self._plan.answer.has_verbatim else ADDED
        )
        if self._column not in table.column_names or set(added) & set(table.column_names):
            raise ConfigError(
                f"The dataset needs the column {self._column!r}, and none of {added}. "
                f"It has {table.column_names}."
            )
        results = dict(run_rows(self._plan, enumerate(table[self._column].to_pylist()), None))
        rows = [as_row(self._plan, index, results[index]) for index in range(len(table))]
        for name in added:
            encode = str if name == "error" else json.dumps
            cells = [encode(row[name]) if name in row else None for row in rows]
            table = table.append_column(name, pyarrow.array(cells, pyarrow.string()))
        return table
