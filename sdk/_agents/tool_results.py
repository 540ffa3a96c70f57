"""What a tool has returned, as the text that the model reads."""

import json
from typing import Any

from pydantic_core import to_jsonable_python


def as_text(value: Any, most_chars: int) -> str:
    if not isinstance(value, str):
        plain = to_jsonable_python(value, fallback=_plain, bytes_mode="hex")
        value = json.dumps(plain, ensure_ascii=False)
    text: str = value.encode(errors="replace").decode()
    if (extra := len(text) - most_chars) > 0:
        return f"{text[:most_chars]}\n[{extra:,} more characters were cut.]"
    return text


def _plain(value: Any) -> Any:
    """Database rows, arrays and tables have contents, which their `repr` may hide or cut short."""
    if hasattr(value, "to_dict") and hasattr(value, "columns"):
        return value.to_dict("records")
    if hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return {str(key): value[key] for key in value.keys()}  # noqa: SIM118 (a row is no dict)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__iter__"):
        return list(value)
    if " at 0x" not in (text := str(value)):
        return text
    if public := {k: v for k, v in getattr(value, "__dict__", {}).items() if k[:1] != "_"}:
        return public
    raise TypeError(f"A tool returned a {type(value).__name__}, which has no form as text or JSON.")
