"""A client for an OpenEnv server's sessions, each of which is a WebSocket that carries JSON.

The `openenv` package has a client too, but it can't be installed beside vLLM, since they need different releases of
`mcp`. It also reconnects by itself, which would put a new environment in the middle of an episode.
"""

import json
import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rlhf.errors import UserError, first_line

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 30.0
_FULL_SECONDS = 30.0  # that a server may stay full while none of its sessions is this process's
_RETRY_SECONDS = 0.1


class ServerError(UserError):
    """An error that the server sent in place of an observation."""

    def __init__(self, url: str, details: dict[str, Any]) -> None:
        super().__init__(
            f"The OpenEnv server at {url} reports {details.get('code')}: {details.get('message')}\n"
            + "".join(f"{line}\n" for line in validation_lines(details))
            + "Its own log may say more."
        )
        self.url, self.details = url, details

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.details)


def validation_lines(details: dict[str, Any]) -> list[str]:
    """Returns a line for each field that the server's validation has refused."""
    return [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in details.get("errors", ())]


@dataclass
class Server:
    """An OpenEnv server's address, and the sessions that this process has there."""

    url: str
    headers: dict[str, str] = field(repr=False)
    sessions: set["Session"] = field(default_factory=set)
    has_warned: bool = False

    def action_schema(self) -> dict[str, Any]:
        """Returns the JSON schema of the server's actions."""
        try:
            reply = httpx2.get(f"{self.url}/schema", headers=self.headers, timeout=_CONNECT_SECONDS)
            return dict(reply.raise_for_status().json()["action"])
        except httpx2.TransportError as error:
            raise self.unreachable(error) from error
        except (httpx2.HTTPStatusError, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"environment.url: {self.url}/schema gives no OpenEnv schema (status {reply.status_code}).\n"
                "Give the server's own address, and environment.api_key_env if it needs a token."
            ) from error

    def unreachable(self, error: Exception) -> UserError:
        return UserError(
            f"environment.url: the OpenEnv server at {self.url} doesn't answer: {first_line(error)}\n"
            "Check that it runs, and its address."
        )


class Session:
    """One environment on the server, which lives as long as the connection does.

    The connection has a thread of its own, so it answers the server's pings while the model writes a long turn.
    """

    def __init__(self, server: Server, timeout_seconds: float | None) -> None:
        self._server = server
        self._timeout_seconds = timeout_seconds
        self._socket: ClientConnection | None = None
        self._connection = ExitStack()
        self._is_closed = False

    def open(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Connects and sends the first message. At a full server it waits for other episodes to end."""
        server, since = self._server, time.monotonic()
        while True:
            self._connect()
            try:
                answer = self.send(kind, data)
            except ServerError as error:
                if error.details.get("code") != "CAPACITY_REACHED":
                    raise
                most = error.details.get("max_sessions")
            else:
                server.sessions.add(self)
                if self._is_closed:  # by a time-out, from another thread
                    self.close()
                return answer
            self._connection.close()
            fix = "Raise max_concurrent_envs in its create_app, or lower environment.concurrency."
            if server.sessions:
                since = time.monotonic()
                if not server.has_warned:
                    server.has_warned = True
                    log.warning("The OpenEnv server takes %s sessions at a time, so episodes queue. %s", most, fix)
            if self._is_closed or time.monotonic() - since > _FULL_SECONDS:
                raise UserError(f"The OpenEnv server at {server.url} is full: others hold its {most} sessions.\n{fix}")
            time.sleep(_RETRY_SECONDS)

    def send(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Sends a `reset` or a `step`, and returns the answer's `observation`, `reward` and `done`."""
        assert self._socket is not None
        try:
            with suppress(ConnectionClosed):  # a server that refuses a session says why before it closes
                self._socket.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(self._socket.recv(self._timeout_seconds))
        except TimeoutError:
            raise UserError(
                f"The OpenEnv server at {self._server.url} gave no answer within {self._timeout_seconds:g} s.\n"
                "If it is only slow, raise environment.timeout_seconds."
            ) from None
        except (WebSocketException, OSError) as error:
            raise self._server.unreachable(error) from error
        if answer["type"] == "error":
            raise ServerError(self._server.url, answer["data"])
        return dict(answer["data"])

    def close(self) -> None:
        self._is_closed = True
        self._connection.close()
        self._server.sessions.discard(self)

    def _connect(self) -> None:
        try:
            connecting = connect(
                f"ws{self._server.url.removeprefix('http')}/ws",
                additional_headers=self._server.headers,
                open_timeout=_CONNECT_SECONDS,
                ping_interval=None,  # a server that computes a step on its event loop would miss them
                close_timeout=2,
                max_size=None,
            )
            self._socket = self._connection.enter_context(connecting)
        except (WebSocketException, OSError) as error:
            raise self._server.unreachable(error) from error
