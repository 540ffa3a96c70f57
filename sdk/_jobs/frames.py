"""Results as a pandas table."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter

from typedraft._calls.result import Result
from typedraft._files.limits import library
from typedraft._jobs.rows import as_row

Results = Iterable[Result[Any]] | Iterable[tuple[Any, Result[Any]]] | Mapping[Any, Result[Any]]


def to_pandas(results: Results, *, each: str | None = None) -> Any:
    """A `DataFrame` with a row for each result, under its key, and a column for each field.

    With `each`, the name of a list of records, it has a row for each of that list's items.
    """
    rows, keys, plain = [], [], TypeAdapter[Any](Any)
    given: Iterable[Any] = results.items() if isinstance(results, Mapping) else results
    for number, entry in enumerate(given):
        key, result = (number, entry) if isinstance(entry, Result) else entry
        value = {} if result.error else plain.dump_python(result.value)
        fields = value if isinstance(value, dict) else {"value": value}
        about = {
            k: v for k, v in as_row(key, result, is_json=False).items() if k not in ("key", "value")
        }
        about = {
            "error": None,
            "lowest_confidence": min(result.confidence.values(), default=None),
        } | about
        about = {f"result.{name}" if name in fields else name: x for name, x in about.items()}
        for item in (fields.pop(each, None) or [{}]) if each else [{}]:
            members = item if isinstance(item, dict) else {"": item}
            rows.append(fields | {f"{each}.{k}".rstrip("."): v for k, v in members.items()} | about)
            keys.append(key)
    pandas = library("pandas", "pandas")
    return pandas.DataFrame(rows, index=pandas.Index(keys, name="key"))
