"""The one HTTP client, for `connect` and for benchmarks."""

import os
import ssl
from collections.abc import Iterator

import httpx

from typedraft.decoding.errors import ConfigError

CONNECT_SECONDS = 10.0


def open_client(url: str, api_key: str | None, silence_seconds: float) -> httpx.Client:
    """`url` is a server's, with or without /v1. The key defaults to `TYPEDRAFT_API_KEY`."""
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        usable = base.scheme in ("http", "https") and base.host and 0 < (base.port or 1) < 1 << 16
    except (AttributeError, TypeError, httpx.InvalidURL):
        usable = False
    if not usable:
        raise ConfigError(f"The URL must be like http://127.0.0.1:8000, not {url!r}.")
    api_key = api_key or os.environ.get("TYPEDRAFT_API_KEY")
    return httpx.Client(
        base_url=base,
        headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else None,
        timeout=httpx.Timeout(silence_seconds, connect=CONNECT_SECONDS),
        limits=httpx.Limits(max_connections=None),
        verify=ssl.create_default_context(),  # the system's certificates
        trust_env=False,  # prompts go to the named server, and to no proxy
    )


def lines_of(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also break a line at separators such as U+2028, which JSON may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)
