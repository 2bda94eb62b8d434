"""The HTTP server that agents call. It listens on loopback, and gives a request to the episode whose key it bears."""

import json
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import socket
from socketserver import TCPServer
from typing import Any
from urllib.request import getproxies_environment

from rlhf.agent import LLM
from rlhf.environments.openai_api import MODEL, ApiError, ChatRequest, Json, stream_chunks

_HOST = "127.0.0.1"
_MAX_BODY_BYTES = 1 << 25

Answer = Callable[[ChatRequest, socket], Json]  # takes a request, and the connection that it came on


class AgentServer(ThreadingHTTPServer):
    """Serves in threads of its own, so that it answers whether an agent's client blocks or not."""

    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__((_HOST, 0), _Handler)
        _bypass_proxies()
        self.episodes: dict[str, Answer] = {}  # by their keys
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_bind(self) -> None:
        """Binds without looking up the host's name, which may ask a name server."""
        TCPServer.server_bind(self)

    @contextmanager
    def serving(self, answer: Answer) -> Iterator[LLM]:
        """Gives an episode a key, which is valid within the block."""
        self.episodes[key := f"sk-{secrets.token_hex(16)}"] = answer
        try:
            yield LLM(f"http://{_HOST}:{self.server_address[1]}/v1", key, MODEL)
        finally:
            del self.episodes[key]

    def handle_error(self, *args: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may leave at any time
            super().handle_error(*args)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def _bypass_proxies() -> None:
    """Keeps agents' clients from sending their calls to a proxy, which has a loopback of its own."""
    proxies = getproxies_environment()
    exempt = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if {"http", "all"} & proxies.keys() and not {"*", _HOST} & {*exempt}:
        os.environ["no_proxy"] = ",".join([*exempt, _HOST])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: AgentServer

    def do_POST(self) -> None:
        try:
            body, path = self._read_body(), self.path.partition("?")[0].rstrip("/")
            key = self.headers.get("Authorization", "").removeprefix("Bearer ")
            if (answer := self.server.episodes.get(key)) is None:
                raise ApiError(
                    "This key is not that of a running episode. Use llm.api_key.", "invalid_api_key", status=401
                )
            if (self.command, path) == ("GET", "/v1/models"):
                model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlhf"}
                self._send(200, json.dumps({"object": "list", "data": [model]}))
            elif (self.command, path) == ("POST", "/v1/chat/completions"):
                request = ChatRequest.parse(body)
                self._send_reply(request, answer(request, self.connection))
            else:
                raise ApiError(f"There is no {path}. Use chat completions: POST /v1/chat/completions.", status=404)
        except ApiError as error:
            self._send(error.status, json.dumps(error.body))

    do_GET = do_POST

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "" if "Transfer-Encoding" in self.headers else "0")
        if not length.isdecimal() or int(length) > _MAX_BODY_BYTES:
            self.close_connection = True
            raise ApiError(f"A request needs a Content-Length of at most {_MAX_BODY_BYTES} bytes.", status=413)
        return self.rfile.read(int(length))

    def _send_reply(self, request: ChatRequest, body: Json) -> None:
        if not request.stream:
            self._send(200, json.dumps(body))
            return
        chunks = stream_chunks(body, bool((request.stream_options or {}).get("include_usage")))
        self._send(
            200, "".join(f"data: {each}\n\n" for each in [*map(json.dumps, chunks), "[DONE]"]), "text/event-stream"
        )

    def _send(self, status: int, text: str, content_type: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.send_header("X-Should-Retry", "false")  # OpenAI's clients would otherwise repeat what can only fail again
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Logs nothing."""
