"""Serves the review page on loopback. Every path begins with a secret, which only the address that
is printed has."""

import json
import re
import secrets
import tempfile
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

from typedraft._review.export import export
from typedraft._review.job_review import JobReview
from typedraft._review.static_page import asset
from typedraft.decoding.errors import ConfigError

HOST, MOST_BYTES = "127.0.0.1", 20_000_000
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class ReviewServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, review: JobReview, port: int) -> None:
        super().__init__((HOST, port), _Handler)
        self.review, self.secret = review, secrets.token_urlsafe(24)
        self.url = f"http://{HOST}:{self.server_port}/{self.secret}/"
        self.files = {
            "": (asset("live.html").replace("{title}", escape(review.out.name)), "text/html"),
            "page.css": (asset("page.css") + asset("live.css"), "text/css"),
            "page.js": (asset("page.js") + asset("live.js"), "text/javascript"),
        }


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        address, host = urlsplit(self.path), self.headers.get("Host", "")
        secret, slash, name = address.path[1:].partition("/")
        # Another site's page has its own origin, or by way of its DNS, its own name for this host.
        is_local = re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", host)
        is_own = is_local and self.headers.get("Origin") in (None, f"http://{host}")
        if not (
            is_own
            and slash
            and secrets.compare_digest(secret.encode(), self.server.secret.encode())
        ):
            self._send(
                HTTPStatus.FORBIDDEN, b"Open the address that `typedraft review` has printed."
            )
            return
        try:
            self._post(name) if self.command == "POST" else self._get(
                name, dict(parse_qsl(address.query))
            )
        except (ConfigError, OSError) as error:
            self._send(HTTPStatus.CONFLICT, str(error).encode(errors="replace"))
        except LookupError:
            self._send(HTTPStatus.NOT_FOUND)
        except (ValueError, TypeError, AttributeError):
            self._send(HTTPStatus.BAD_REQUEST)

    do_POST = do_GET

    def _get(self, name: str, query: dict[str, str]) -> None:
        review = self.server.review
        if name == "page":
            picture = review.picture(json.loads(query["key"]), int(query["number"]))
            self._send(HTTPStatus.OK, picture, "image/jpeg")
        elif name == "export":
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"{review.out.stem}.checked{review.out.suffix}")
                export(review, path, lambda notice: None)
                saved = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.name)}"}
                self._send(HTTPStatus.OK, path.read_bytes(), "application/octet-stream", **saved)
        else:
            text, kind = self.server.files[name]
            self._send(HTTPStatus.OK, text.encode(errors="replace"), f"{kind}; charset=utf-8")

    def _post(self, name: str) -> None:
        review = self.server.review
        work = {"show": review.show, "act": review.act, "find": review.find, "words": review.words}
        if not 0 <= (size := int(self.headers.get("Content-Length", ""))) <= MOST_BYTES:
            raise ValueError(size)
        answer = work[name](json.loads(self.rfile.read(size)))
        self._send(HTTPStatus.OK, json.dumps(answer).encode(), "application/json")

    def _send(
        self, status: HTTPStatus, body: bytes = b"", kind: str = "text/plain", **more: str
    ) -> None:
        self.send_response(status)
        for name, value in (
            HEADERS | more | {"Content-Type": kind, "Content-Length": len(body)}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
