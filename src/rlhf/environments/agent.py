"""`environment=agent`: trains a program of the user's, which calls the model as it would any OpenAI-style server."""

import asyncio
import copy
import inspect
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, wait
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rlhf.agent import LLM, Step, Task
from rlhf.data.chat import PromptFormat
from rlhf.environments.agent_server import AgentServer
from rlhf.environments.base import AgentProgram, EnvironmentSettings
from rlhf.environments.chat_completions import ChatCompletions, Conversations
from rlhf.environments.contexts import Transcript
from rlhf.environments.openai_api import ApiError, ChatRequest, Json
from rlhf.environments.players import EpisodeSpec, record_step
from rlhf.environments.runner import CLOSING_SECONDS, EnvironmentRunner, TimeLimit, call_user_code
from rlhf.errors import UserError, first_line
from rlhf.generators.base import SamplingSettings
from rlhf.types import Completion
from rlhf.user_code.event_loop import ThreadCall
from rlhf.user_code.loading import load_callable

log = logging.getLogger(__name__)


class AgentSettings(EnvironmentSettings):
    """The keys of `environment=agent`."""

    path: str
    kwargs: dict[str, Any]

    def build(self, form: PromptFormat, sampling: SamplingSettings) -> AgentProgram:
        solve = load_callable("environment.path", self.path)
        try:
            inspect.signature(solve).bind("task", "llm", **self.kwargs)
        except TypeError as error:
            raise UserError(
                f"environment.path: {self.path} must take a task, an llm, and any environment.kwargs: {error}. "
                "For a subclass of rlhf.agent.Environment, choose environment=custom."
            ) from error

        async def with_kwargs(task: Task, llm: LLM) -> Any:
            work = partial(solve, task, llm, **copy.deepcopy(self.kwargs))
            result = work() if inspect.iscoroutinefunction(solve) else await _to_its_end_in_a_thread(work)
            return await result if inspect.isawaitable(result) else result

        return AgentProgram(with_kwargs)


async def _to_its_end_in_a_thread(work: Callable[[], Any]) -> Any:
    """Waits for a plain agent even if it is cancelled, so that a run which is ending lets the agent clean up."""
    call = ThreadCall(work).start_thread()
    ended = asyncio.wrap_future(call.future)
    try:
        await asyncio.wait([ended])
    finally:
        await asyncio.wait([ended])
    return call.result()


class _ProgramThread:
    """Runs agents on an event loop of their own. On the rollout's, a client that blocks would wait for itself."""

    def __init__(self, program: AgentProgram) -> None:
        self._program = program
        self._loop = asyncio.SelectorEventLoop()
        self._lifetime = AsyncExitStack()
        self._entered: asyncio.Task[Any] | None = None
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def solve(self, task: Task, llm: LLM) -> Any:
        """Runs the program, and waits for it on the caller's loop."""
        result, error = await asyncio.wrap_future(self._submit(self._solve(task, llm)))
        if error is not None:
            raise error
        return result

    async def _solve(self, task: Task, llm: LLM) -> tuple[Any, BaseException | None]:
        try:
            if self._program.lifetime is not None:
                entering = self._lifetime.enter_async_context
                self._entered = self._entered or asyncio.create_task(entering(self._program.lifetime()))
                await asyncio.shield(self._entered)
            return await call_user_code(self._program.solve, task, llm), None
        except (Exception, SystemExit) as error:  # SystemExit would end the loop
            return None, error

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _shut_down(self) -> None:
        try:
            await self._lifetime.aclose()
        finally:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                if not task.cancelling():  # or its cleaning up would be broken off
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    def close(self) -> None:
        done, _ = wait([self._submit(self._shut_down())], CLOSING_SECONDS)
        if not done:
            log.warning("The agents hadn't all ended %g s after they were cancelled.", CLOSING_SECONDS)
        elif (error := done.pop().exception()) is not None:
            log.warning("The environment wasn't closed: %s", first_line(error))
        self._loop.call_soon_threadsafe(self._loop.stop)


class AgentPlayer:
    """Plays each episode by running the user's program, and answering its calls. Threads start with the first."""

    def __init__(self, program: AgentProgram, chats: ChatCompletions, runner: EnvironmentRunner) -> None:
        self._program = program
        self._chats = chats
        self._runner = runner
        self._started = ExitStack()

    @cached_property
    def _server(self) -> AgentServer:
        return self._started.enter_context(closing(AgentServer()))

    @cached_property
    def _thread(self) -> _ProgramThread:
        return self._started.enter_context(closing(_ProgramThread(self._program)))

    async def play(self, spec: EpisodeSpec) -> Transcript:
        origin = spec.prompt.origin
        conversations: Conversations

        async def run(limit: TimeLimit) -> Any:
            nonlocal conversations

            async def generate(*request: Any) -> list[Completion]:
                with limit.suspended():  # waiting for the model is no fault of the agent's
                    return await spec.generate(*request)

            conversations = Conversations(self._chats, replace(spec, generate=generate))
            try:
                with closing(_Calls(conversations)) as calls, self._server.serving(calls.answer_from_thread) as llm:
                    return await self._thread.solve(spec.task(), llm)
            except Exception as error:
                if conversations.cut_off_by(error):
                    return None
                raise

        returned = await self._runner.call("The agent", origin, run)
        if not (transcript := conversations.transcript()).turns:
            raise UserError(f"{origin}: the agent got no reply from the model. Have it call llm.base_url.")
        if returned is not None:
            record_step(
                transcript, returned if isinstance(returned, Step) else Step(reward=returned), f"{origin}: the agent"
            )
        return transcript

    async def wait_for_cleanup(self) -> None:
        """Does nothing, since `close` waits for the agents."""

    def close(self) -> None:
        self._started.close()


class _Calls:
    """Carries one episode's requests from the server's threads to the rollout's loop."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations = conversations
        self._loop = asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] = set()
        self._is_open = True

    def answer_from_thread(self, request: ChatRequest, connection: socket.socket) -> Json:
        try:
            return asyncio.run_coroutine_threadsafe(self._answer(request, connection), self._loop).result()
        except ApiError:
            raise
        except CancelledError:
            raise ApiError("This episode has ended.", "invalid_api_key", status=401) from None
        except Exception as error:
            raise ApiError(f"The call failed: {error!r}", status=500) from error

    async def _answer(self, request: ChatRequest, connection: socket.socket) -> Json:
        if not self._is_open or (task := asyncio.current_task()) is None:
            raise asyncio.CancelledError
        self._running.add(task)
        self._loop.add_reader(connection, self._cancel_if_closed, task, connection)
        try:
            return await self._conversations.answer(request)
        finally:
            self._loop.remove_reader(connection)
            self._running.discard(task)

    def _cancel_if_closed(self, task: asyncio.Task[Any], connection: socket.socket) -> None:
        """Drops a call whose client has hung up, since a reply that no agent has read mustn't share its reward."""
        self._loop.remove_reader(connection)
        with suppress(OSError):
            if connection.recv(1, socket.MSG_PEEK):  # its next request
                return
        task.cancel()

    def close(self) -> None:
        """Drops the calls that the agent hasn't waited for."""
        self._is_open = False
        for task in self._running:
            task.cancel()
