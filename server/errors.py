"""Errors in OpenAI's shape, and on its own routes in Anthropic's."""

import logging
from contextvars import ContextVar
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Scope

from typedraft.decoding import errors

STATUSES: dict[type[Exception], tuple[int, str]] = {
    errors.ConfigError: (400, "invalid_request"),
    errors.SchemaError: (400, "invalid_schema"),
    errors.ContextLengthError: (400, "context_length_exceeded"),
    errors.OutputValidationError: (422, "invalid_output"),
    errors.RequestTimeoutError: (408, "timeout"),
    errors.EngineClosedError: (503, "engine_stopped"),
}
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}

request_id: ContextVar[str] = ContextVar("request_id", default="A request")
_log = logging.getLogger(__name__)


class NoThreadsError(errors.ConfigError):
    """Anthropic's tool runner recognises this error's code, and then sends whole conversations."""


def failure_body(
    error: Exception, status: int | None = None, code: str | None = None
) -> tuple[int, dict[str, Any]]:
    known = (usual for kind, usual in STATUSES.items() if isinstance(error, kind))
    usual = next(known, (500, "engine_error"))
    status, code = status or usual[0], code or usual[1]
    message = str(error)
    if status == 500:
        _log.error("%s failed", request_id.get(), exc_info=error)
    else:
        _log.info("%s ended with %d: %.300r", request_id.get(), status, message)
    if not isinstance(error, errors.TypedraftError):
        message = "The server failed on this request. Its log has the cause."
    details = {
        "message": message.encode(errors="backslashreplace").decode(),
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": None,
        "code": code,
        "cause": type(error).__name__,
    }
    return status, {"error": details}


def anthropic_body(status: int, body: dict[str, Any]) -> dict[str, Any]:
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error")
    error = {"type": kind, "message": body["error"]["message"]}
    if body["error"]["cause"] == NoThreadsError.__name__:
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def failure(
    scope: Scope, error: Exception, status: int | None = None, code: str | None = None
) -> JSONResponse:
    status, body = failure_body(error, status, code)
    if scope["path"].startswith(ANTHROPIC_PATH):
        body = anthropic_body(status, body)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(body, status, headers.get(status))
