"""Serves the page for correcting, on loopback, to that page alone."""

import json
import re
import secrets
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from typedraft._correcting.desk import Desk
from typedraft._review.page import asset
from typedraft.decoding.errors import ConfigError

HOST, MOST_BYTES = "127.0.0.1", 20_000_000
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
PAGE = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="token" content="{token}"><title>Review of {title}</title>
<link rel="stylesheet" href="/page.css"><script defer src="/page.js"></script>
<header>
  <button id="previous" title="Alt+Up">Previous</button>
  <label>Row <input id="number" type="number" min="1"> <span id="count"></span></label>
  <button id="next" title="Alt+Down">Next</button>
  <button id="switch" title="Alt+T">Text</button>
  <button id="accept" title="Ctrl+Enter">Accept</button>
</header>
<p id="status" role="status"></p><main></main>
<footer>To correct a value, type it and press Enter, or select it in the document. Ctrl+Enter
accepts the row, and Alt+Up and Alt+Down move between rows. Alt+S goes from a value to the text,
where Shift and the arrow keys select, and Enter takes the selection. Labels go to {labels}.
</footer>
"""


class ReviewServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, desk: Desk, title: str, port: int) -> None:
        super().__init__((HOST, port), _Handler)
        self.desk, self.token = desk, secrets.token_urlsafe()
        self.url = f"http://{HOST}:{self.server_port}/"
        page = PAGE.format(token=self.token, title=escape(title), labels=escape(desk.labels.name))
        own = {
            kind: Path(__file__).with_name(f"desk.{kind}").read_text("utf-8")
            for kind in ("css", "js")
        }
        self.files = {
            "/": (page, "text/html"),
            "/page.css": (asset("page.css") + own["css"], "text/css"),
            "/page.js": (asset("page.js") + own["js"], "text/javascript"),
        }


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        if not self._is_own():
            self._send(HTTPStatus.FORBIDDEN)
        elif self.path in self.server.files:
            text, kind = self.server.files[self.path]
            self._send(HTTPStatus.OK, text.encode(errors="replace"), f"{kind}; charset=utf-8")
        elif found := re.fullmatch(r"/page/(\d{1,9})/([1-9]\d{0,8})", self.path):
            try:
                picture = self.server.desk.picture(int(found[1]), int(found[2]))
            except (LookupError, ConfigError):
                self._send(HTTPStatus.NOT_FOUND)
            else:
                self._send(HTTPStatus.OK, picture, "image/jpeg")
        else:
            self._send(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        desk, token = self.server.desk, self.headers.get("X-Token", "").encode()
        work = {"/show": desk.show, "/edit": desk.edit, "/words": desk.words}.get(self.path)
        if not (
            work and self._is_own() and secrets.compare_digest(token, self.server.token.encode())
        ):
            self._send(HTTPStatus.FORBIDDEN)
            return
        try:
            if not 0 <= (size := int(self.headers.get("Content-Length", ""))) <= MOST_BYTES:
                raise ValueError(size)
            answer = work(json.loads(self.rfile.read(size)))
        except ConfigError as error:
            self._send(HTTPStatus.CONFLICT, str(error).encode(errors="replace"))
        except (ValueError, LookupError, TypeError, AttributeError):
            self._send(HTTPStatus.BAD_REQUEST)
        else:
            self._send(HTTPStatus.OK, json.dumps(answer).encode(), "application/json")

    def _is_own(self) -> bool:
        """Another site's page has its own origin, or by way of its DNS, its own name for this
        host."""
        host = self.headers.get("Host", "")
        is_local = re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", host)
        return bool(is_local) and self.headers.get("Origin") in (None, f"http://{host}")

    def _send(self, status: HTTPStatus, body: bytes = b"", kind: str = "text/plain") -> None:
        self.send_response(status)
        for name, value in (HEADERS | {"Content-Type": kind, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
