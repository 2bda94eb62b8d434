"""A real HTTP server on loopback, whose answers a test scripts."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, DROP = object(), object()


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict


class Server(ThreadingHTTPServer):
    """Each answer is a body, a status, (status, body[, headers]), HANG, DROP, or a function from the request to one.

    The last one repeats.
    """

    request_queue_size = 64

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.seen = list(answers), []
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.busy = self.most_busy = 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        seen = Seen(self.path, dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        with server.lock:
            answer = server.answers[min(len(server.seen), len(server.answers) - 1)]
            server.seen.append(seen)
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        answer = answer(seen) if callable(answer) else answer
        with server.lock:
            server.busy -= 1
        if answer is HANG:
            server.closing.wait()
        elif answer is not DROP:
            with suppress(ConnectionError):
                self._send(*{tuple: answer, int: (answer, "No")}.get(type(answer), (200, answer)))

    def _send(self, status, body, headers=()):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        """Quiet."""
