"""The real hub client, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT, HUGE = "a" * 40, 10**13
ASK = """
import sys
from typedraft import LLM, ModelError
from typedraft.engine.models.weights.hub import find_gguf
for line in sys.argv[1:]:
    try:
        print(eval(line))
    except ModelError as error:
        print(error)
"""


@pytest.fixture
def hub(model, tmp_path):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    files |= dict.fromkeys(
        ("m-IQ4_0.gguf", "mmproj-Q4_0.gguf", "m.Q4_0.gguf", "m-F16.gguf"), b"GGUF"
    )
    sizes = {name: len(data) for name, data in files.items()}
    sizes |= dict.fromkeys(("model.safetensors", "m-F16.gguf"), HUGE)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            if "/tree/" in path:
                entries = [{"type": "file", "path": x, "size": sizes[x], "oid": "1"} for x in files]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "o/r", "sha": COMMIT}).encode()
            else:
                ask.fetched.add(name := path.rpartition("/")[2])
                body = files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments): ...

    def ask(*lines, offline=False):
        environment = os.environ | {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", ASK, *lines]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    ask.fetched = set()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield ask
        server.shutdown()


def test_a_name_picks_the_gguf_file_of_that_type_which_then_needs_no_hub(hub):
    found, lacking = hub("find_gguf('o/r', 'q4_0', None)", "LLM('o/r:Q6_K')")
    assert hub.fetched == {"m.Q4_0.gguf"} and "no Q6_K file. It has: m-IQ4_0.gguf" in lacking
    again = (f"find_gguf('o/r', 'Q4_0', {revision!r})" for revision in (None, COMMIT, "main"))
    assert hub(*again, offline=True) == [found] * 3


def test_a_model_that_cannot_fit_is_refused_before_it_is_downloaded(hub):
    checkpoint, gguf = hub("LLM('o/r')", "LLM('o/r:F16')")
    assert "needs about 10000.0 GB" in checkpoint and 'even quantization="int4"' in checkpoint
    assert "needs 10000.0 GB" in gguf and "Q4_0.gguf would fit" in gguf
    assert not hub.fetched & {"model.safetensors", "m-F16.gguf"}
