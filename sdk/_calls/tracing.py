"""OpenTelemetry spans, in its conventions for generative AI.

A program that has set OpenTelemetry up has imported it. Any other pays nothing, not even an import.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

CONTENT_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class TraceSpan:
    """It is the current span only inside `current`, since a generator cannot keep a context."""

    def __init__(self, operation: str, subject: str, attributes: Mapping[str, Any]) -> None:
        self._trace: Any = sys.modules.get("opentelemetry.trace")
        self._span: Any = None
        if self._trace:
            tracer = self._trace.get_tracer("typedraft")
            self._span = tracer.start_span(f"{operation} {subject}".strip())
            self.set({"operation.name": operation, "provider.name": "typedraft", **attributes})

    def set(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items() if self._span else ():
            if value is not None:
                self._span.set_attribute(f"gen_ai.{name}", value)

    @property
    def takes_content(self) -> bool:
        switch = os.environ.get(CONTENT_SWITCH, "") if self._span else ""
        return switch.lower() not in ("", "false", "no_content")

    def set_content(self, name: str, content: Any) -> None:
        if self.takes_content:
            self.set(
                {name: content if isinstance(content, str) else json.dumps(content, default=str)}
            )

    def add_event(self, name: str, attributes: Mapping[str, str]) -> None:
        if self._span:
            self._span.add_event(name, attributes)

    def fail(self, kind: str) -> None:
        """Only by its kind, since an error's message may quote a prompt."""
        if self._span:
            self._span.set_attribute("error.type", kind)
            self._span.set_status(self._trace.StatusCode.ERROR)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        quiet = {"record_exception": False, "set_status_on_exception": False}
        with self._trace.use_span(self._span, **quiet) if self._span else contextlib.nullcontext():
            yield

    def __enter__(self) -> "TraceSpan":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, Exception):
            self.fail(kind.__name__)
        if self._span:
            self._span.end()


def as_parts(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": content}]}
