"""Gives coroutines an async `generate`, on top of a generator that is stepped from outside their event loop."""

import asyncio
from collections.abc import Callable

from rlhf.protocols import Generator, ProgressCallback
from rlhf.types import Completion, Request


class Scheduler:
    """Collects the requests of a rollout's coroutines, and passes them on between the generator's steps.

    How sums are rounded depends on which requests share a batch, and so on when they come. With `expected`, they are
    held back until that many have come and the generator is idle. With `is_one_by_one`, each is decoded on its own.
    """

    def __init__(
        self,
        generator: Generator,
        wake: Callable[[], None],
        expected: Callable[[], int] | None = None,
        is_one_by_one: bool = False,
    ) -> None:
        self._generator = generator
        self._wake = wake
        self._expected = expected
        self._is_one_by_one = is_one_by_one
        self._arrived: list[Request] = []
        self._abandoned: list[Request] = []
        self._results: dict[Request, asyncio.Future[list[Completion]]] = {}

    async def generate(self, request: Request) -> list[Completion]:
        """Returns a completion for each of the request's seeds."""
        result: asyncio.Future[list[Completion]] = asyncio.get_running_loop().create_future()
        self._results[request] = result
        self._arrived.append(request)
        self._wake()
        try:
            return await result
        except asyncio.CancelledError:
            self._arrived = [each for each in self._arrived if each is not request]
            self._abandoned.append(request)
            raise
        finally:
            del self._results[request]

    @property
    def has_work(self) -> bool:
        return self._generator.is_busy or bool(self._admissible())

    def _admissible(self) -> list[Request]:
        if self._is_one_by_one:
            return [] if self._generator.is_busy else self._arrived[:1]
        if self._expected and (self._generator.is_busy or len(self._arrived) < self._expected()):
            return []
        return self._arrived

    def step(self, advance: ProgressCallback) -> None:
        """Takes one step of the generator, and gives the coroutines whose requests have ended their completions."""
        while self._abandoned:
            self._generator.abort(self._abandoned.pop())
        if admitted := self._admissible():
            if self._is_one_by_one:
                self._generator.clear_cache()
            self._arrived = self._arrived[len(admitted) :]
            self._generator.submit(admitted)
        for request, completions in self._generator.step(advance) if self._generator.is_busy else ():
            if not self._results[request].done():
                self._results[request].set_result(completions)
