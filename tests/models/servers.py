"""An HTTP server on loopback whose replies a test sets."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """Where the connection closes, though the headers promised the whole body."""
    has_length: bool = True


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        reply = self.server.replies.get(path, self.server.otherwise)
        reply = reply() if callable(reply) else reply
        self.send_response(reply.status)
        length = {"Content-Length": len(reply.body)} if reply.has_length else {}
        for name, value in (length | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        return reply

    def do_GET(self):
        reply = self.do_HEAD()
        self.wfile.write(reply.body[: reply.cut_at])

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    """The server has `url`, `replies` by path, the reply for `otherwise`, and the `requests` so far."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.replies, server.otherwise, server.requests = {}, Reply(status=404), []
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
