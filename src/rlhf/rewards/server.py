"""The HTTP server of `rlhf.serve`. Uvicorn runs on a thread of its own, because rewards need the main thread."""

import asyncio
import logging
import queue
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from rlhf.errors import UserError
from rlhf.protocols import Reward
from rlhf.rewards.external.openrlhf import RewardRequest, make_reply
from rlhf.types import StepInfo

log = logging.getLogger(__name__)

ROUTE = "/get_reward"
_POLL_SECONDS = 0.5


class RewardServer:
    """Queues requests as they arrive, for the main thread to score one by one in `answer_next`."""

    def __init__(self, reward: Reward, token: str, max_bytes: int) -> None:
        self._reward = reward
        self._token = token
        self._waiting: queue.SimpleQueue[tuple[RewardRequest, Future[JSONResponse]]] = queue.SimpleQueue()
        self._app = Starlette(routes=[Route(ROUTE, self._receive, methods=["POST"])], max_body_size=max_bytes)

    @contextmanager
    def listening(self, listener: socket.socket) -> Iterator[None]:
        """Accepts requests on the socket while the block runs."""
        config = uvicorn.Config(self._app, lifespan="off", log_config=None, access_log=False, server_header=False)
        server = uvicorn.Server(config)
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        try:
            yield
        finally:
            server.should_exit = True

    def answer_next(self) -> None:
        """Scores the next request in the queue, or returns after a moment if none comes."""
        with suppress(queue.Empty):
            body, answer = self._waiting.get(timeout=_POLL_SECONDS)
            if answer.set_running_or_notify_cancel():
                answer.set_result(self._score(body))

    def _score(self, body: RewardRequest) -> JSONResponse:
        if not body.query:
            return JSONResponse({"rewards": [], "extra_logs": {}})
        try:
            responses = body.responses()
            self._reward.check([response.prompt for response in responses])
        except UserError as error:
            return _error(422, str(error))
        try:
            return JSONResponse(make_reply(self._reward.score(responses, StepInfo(0, 0))))
        except Exception as error:  # one request mustn't end the service for the others
            log.error("%s", error, exc_info=not isinstance(error, UserError))
            return _error(500, "A reward failed. The server's log has the cause.")

    async def _receive(self, request: Request) -> JSONResponse:
        """Checks a request's origin, token and body, and returns the reply once it is scored."""
        # Any web page can post to a port on loopback, and a reward may run the code that it is sent.
        if "Origin" in request.headers:
            return _error(403, "Requests from a browser are refused.")
        authorization = request.headers.get("Authorization", "").encode()
        if self._token and not secrets.compare_digest(authorization, f"Bearer {self._token}".encode()):
            return _error(401, "Send the server's token, as Authorization: Bearer TOKEN.")
        try:
            body = RewardRequest.model_validate_json(await request.body())
        except ClientDisconnect:
            return _error(400, "The request broke off.")
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or "The request"
            return _error(422, f"{field}: {problem['msg']}. Send JSON with the lists query, prompts and labels.")
        return await self._enqueue_and_wait(body, request)

    async def _enqueue_and_wait(self, body: RewardRequest, request: Request) -> JSONResponse:
        """Waits for the reply. A client that hangs up leaves the queue, or its retries would lengthen every wait."""
        answer: Future[JSONResponse] = Future()
        self._waiting.put((body, answer))
        answered = asyncio.wrap_future(answer)
        while not (await asyncio.wait([answered], timeout=_POLL_SECONDS))[0]:
            if await request.is_disconnected():
                answered.cancel()
                return _error(400, "The request broke off.")
        return answered.result()


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)
