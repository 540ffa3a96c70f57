"""`typedraft serve`: HTTP in this process, and the engine's core in another."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from signal import SIGINT, SIGTERM, signal

import uvicorn

from typedraft.decoding.errors import ConfigError, EngineClosedError
from typedraft.engine.config import EngineConfig
from typedraft.engine.handle import Engine, Loop
from typedraft.engine.limits import yield_to_the_kernels
from typedraft.engine.runtime.start import start_engine
from typedraft.server.app import ServerOptions, create_app
from typedraft.server.visitors import is_loopback

LINGER_SECONDS = 10.0
"""How long the server goes on answering with errors after its engine has died."""
LOAD_LOG_SECONDS = 10.0
FAREWELL_SECONDS = 3
"""After the drain, for the requests that it ended to be told so."""

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, before the engine could be closed."""
        for number in (SIGINT, SIGTERM):
            signal(number, self.handle_exit)
        yield


def serve(
    config: EngineConfig, options: ServerOptions, host: str, port: int, drain_seconds: int
) -> None:
    # Binding comes first, so that a port in use is found before the model loads.
    with _bound(host, port) as listener:
        if is_loopback(listener.getsockname()[0]):
            options = replace(options, allowed_hosts=(host, *(options.allowed_hosts or ())))
        engine = start_engine(config, own_process=True)
        try:
            settings = uvicorn.Config(
                create_app(engine, options),
                log_level="warning",
                timeout_graceful_shutdown=drain_seconds + FAREWELL_SECONDS,
                timeout_keep_alive=75,
            )
            listener.listen(settings.backlog)
            where = f"[{host}]" if ":" in host else host
            url = f"http://{where}:{listener.getsockname()[1]}"
            _log.info("Serving %s at %s/v1", options.model_name, url)
            asyncio.run(
                _run(_Server(settings), listener, engine, options.max_requests, drain_seconds)
            )
        finally:
            engine.loop.close()


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error}. See --host and --port."
        ) from None
    return listener


async def _run(
    server: _Server, listener: socket.socket, engine: Engine, threads: int, drain_seconds: int
) -> None:
    cut_off = False

    async def exit_if_the_engine_dies() -> None:
        with contextlib.suppress(EngineClosedError):
            while True:
                engine.loop.check_open()
                await asyncio.sleep(0.5)
        await asyncio.sleep(LINGER_SECONDS)
        server.should_exit = True

    async def close_after_the_drain() -> None:
        nonlocal cut_off
        while not server.should_exit:
            await asyncio.sleep(0.1)
        await asyncio.sleep(drain_seconds)
        cut_off = True
        await asyncio.to_thread(engine.loop.close)  # which ends each request with an error

    # A thread for every request if need be, so that slow grammars hold up no other.
    pool = ThreadPoolExecutor(threads + 2, initializer=yield_to_the_kernels)
    asyncio.get_running_loop().set_default_executor(pool)
    watches = (exit_if_the_engine_dies(), close_after_the_drain(), log_load(engine.loop))
    tasks = [*map(asyncio.create_task, watches)]
    await server.serve([listener])
    for task in tasks:
        task.cancel()
    if not cut_off:
        engine.loop.check_open()


async def log_load(loop: Loop) -> None:
    """An idle server logs nothing."""
    before = await asyncio.to_thread(loop.stats)
    while True:
        await asyncio.sleep(LOAD_LOG_SECONDS)
        now = await asyncio.to_thread(loop.stats)
        if now.steps > before.steps:
            _log.info(
                "%d running, %d waiting, KV cache %.0f%% used; "
                "%.1f prompt and %.1f output tokens a second",
                now.running,
                now.waiting,
                100 * (1 - now.free_blocks / now.total_blocks),
                (now.prompt_tokens - before.prompt_tokens) / LOAD_LOG_SECONDS,
                (now.output_tokens - before.output_tokens) / LOAD_LOG_SECONDS,
            )
        before = now
