"""`typedraft serve` as a real process, on a free port of the loopback interface."""

import contextlib
import re
import subprocess
import sys
import time
from typing import NamedTuple

import httpx
import psutil

MAIN = [sys.executable, "-c", "from typedraft.cli.main import main; raise SystemExit(main())"]
KEY = "open-sesame"


class Server(NamedTuple):
    url: str
    process: psutil.Popen
    http: httpx.Client

    def metric(self, name):
        return float(
            re.search(rf"^typedraft:{name} (\S+)", self.http.get("/metrics").text, re.M)[1]
        )

    def wait_until_idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        eventually(lambda: not any(map(self.metric, names)))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


@contextlib.contextmanager
def serving(model, *flags):
    named = ["--port", "0", "--api-key", KEY, "--served-model-name", "tiny"]
    command = [*MAIN, "serve", str(model), *named, *map(str, flags)]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                found[0] for x in process.stderr if (found := re.search(r"http://\S+\d(?=/v1)", x))
            )
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
                yield Server(url, process, http)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert "Traceback" not in (log := process.stderr.read()), log
