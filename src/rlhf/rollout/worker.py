"""Generates one process's share of rollouts. The same code runs in a rank and in an engine, and uses no collective.

Each group is a coroutine. One thread takes turns between running those until all are waiting, and stepping the
generator. So users' code stays on the main thread, where signals reach it, and torch keeps a single pool of threads.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import detokenize, reply_text
from rlhf.environments.agent import AgentPlayer
from rlhf.environments.players import EpisodeSpec
from rlhf.environments.runner import CLOSING_SECONDS
from rlhf.generators.base import EnginePlan
from rlhf.images.illustrated import images_in
from rlhf.images.image import Image
from rlhf.protocols import Generator, ProgressCallback
from rlhf.rewards.early import EarlyScorer
from rlhf.rewards.weighted import RewardWorker
from rlhf.rollout.episodes import EpisodeRunner
from rlhf.rollout.orders import Order, Rollout, Share, set_decoder
from rlhf.rollout.scheduler import Scheduler
from rlhf.rollout.settings import RolloutSettings
from rlhf.rollout.shutdown import unless_stopped
from rlhf.types import Completion, Prompt, Request, Response, SampledGroup
from rlhf.user_code.event_loop import EventLoop, until_idle
from rlhf.user_code.watchdog import Watchdog, WatchdogTimeout

log = logging.getLogger(__name__)


_SLICE_SECONDS = 0.1  # the longest that the coroutines run or wait before the generator and the rewards are looked at
_ENGINE_CALL_SECONDS = 0.2  # after which an engine takes its next call, such as one with new weights
_QUEUED_PER_ROW = 2  # responses that a generator is given for each that it can decode at once


@dataclass
class _ShareInProgress:
    rollout: Rollout
    seconds_before: Counter[str]
    tasks: dict[int, asyncio.Task[SampledGroup]] = field(default_factory=dict)
    running: set[asyncio.Task[SampledGroup]] = field(default_factory=set)
    is_complete: bool = False  # whether it has all of its prompts


class RolloutWorker:
    """Turns prompts into groups of responses, by playing episodes if there is an environment."""

    def __init__(
        self, settings: RolloutSettings, generator: Generator, episodes: EpisodeRunner | None, rewards: RewardWorker
    ) -> None:
        self._settings = settings
        self._generator = generator
        self._episodes = episodes
        self._rewards = rewards
        self._loop = EventLoop()
        self._loop_stopped_at = time.monotonic()
        self._wake_up: asyncio.Future[None] | None = None
        is_paced = settings.deterministic and episodes is not None
        # An agent may make any number of calls at once, so nothing tells when all have come.
        is_one_by_one = is_paced and episodes is not None and isinstance(episodes.player, AgentPlayer)
        self._scheduler = Scheduler(generator, self._wake, self._open_episodes if is_paced else None, is_one_by_one)
        self._scorer = EarlyScorer(rewards, self._wake)
        self._shares: dict[int, _ShareInProgress] = {}
        self._failure: BaseException | None = None
        self._unfinished = 0  # responses
        self._seconds = Counter[str]()
        self._advance: ProgressCallback = lambda _: None

    def room(self) -> int:
        """Returns how many more responses the worker should be given in order to be busy."""
        most = self._episodes.settings.concurrency if self._episodes else _QUEUED_PER_ROW * self._generator.max_rows
        return most - self._unfinished

    def _open_episodes(self) -> int:
        return self._unfinished + min(0, self.room())

    def complete(self, order: Order, advance: ProgressCallback) -> Share:
        """Does the whole of one order, in the trainer's own process."""
        self._advance = advance
        return self._work([order], 0, math.inf)[order.rollout.number]

    def _work(self, orders: Sequence[Order], version: int, seconds: float) -> dict[int, Share]:
        deadline = time.monotonic() + seconds
        try:
            for order in orders:
                self._start(order, version)
            while True:
                self._run_coroutines()
                self._scorer.start_threads()
                if finished := self._finished_shares():
                    return finished
                wants_more = self.room() > 0 and not all(share.is_complete for share in self._shares.values())
                if wants_more or time.monotonic() > deadline:
                    return {}
                self._take_next_step()
        except BaseException as cause:
            self._abort(is_stopping=not isinstance(cause, Exception))
            raise

    def _take_next_step(self) -> None:
        """Generates, or else scores, or else waits until there is something to do."""
        if self._scheduler.has_work:
            with self._timed("generate"):
                self._scheduler.step(lambda tokens: self._advance(0 if self._episodes else tokens))
            return
        with self._timed("reward"):
            if self._scorer.score_on_this_thread():
                return
        self._run_coroutines(should_wait=True)

    def _run_coroutines(self, should_wait: bool = False) -> None:
        """Runs the groups' coroutines until all are waiting, and raises the error of any that has failed."""

        async def run() -> None:
            if should_wait:
                self._wake_up = asyncio.get_running_loop().create_future()
                await asyncio.wait([self._wake_up], timeout=_SLICE_SECONDS)
            await until_idle(_SLICE_SECONDS if self._episodes else None)

        runner = self._episodes.runner if self._episodes else None
        if runner is not None:
            runner.stalled_seconds += max(0, time.monotonic() - self._loop_stopped_at - _SLICE_SECONDS)
        is_playing = runner is not None and self._unfinished > 0
        with self._timed("environment" if is_playing else "reward" if should_wait else "generate"):
            try:
                self._loop.run(run(), runner.watchdog if runner else None)
            except WatchdogTimeout:
                assert runner is not None
                raise runner.timeout_error("The environment", "a row") from None
        self._loop_stopped_at = time.monotonic()
        if self._failure is not None:
            raise self._failure

    def _wake(self) -> None:
        """Ends the wait for something to do. Any thread may call this."""
        if (waiting := self._wake_up) is not None and not waiting.done():
            with suppress(RuntimeError):  # the loop has been closed
                waiting.get_loop().call_soon_threadsafe(waiting.cancel)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started  # type: ignore[assignment]

    def _start(self, order: Order, version: int) -> None:
        rollout = order.rollout
        share = self._shares.setdefault(rollout.number, _ShareInProgress(rollout, self._seconds.copy()))
        share.is_complete = order.is_last

        def on_done(task: asyncio.Task[SampledGroup]) -> None:
            share.running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._failure = self._failure or error
            self._wake()

        for position, (prompt, seeds) in order.prompts.items():
            self._unfinished += len(seeds)
            share.tasks[position] = task = self._loop.start(self._sample_group(prompt, seeds, rollout, version))
            share.running.add(task)
            task.add_done_callback(on_done)

    async def _sample_group(self, prompt: Prompt, seeds: list[int], rollout: Rollout, version: int) -> SampledGroup:
        limit = rollout.sampling.get("max_new_tokens", self._settings.generator.max_new_tokens)

        async def generate(
            ids: list[int], seeds: list[int], limit: int, stop: Sequence[str] | None, images: Sequence[Image]
        ) -> list[Completion]:
            return await self._scheduler.generate(
                Request(ids, seeds, limit, stop, rollout.sampling, bool(self._episodes), images)
            )

        def on_episode_end() -> None:
            self._unfinished -= 1
            self._advance(limit)
            self._wake()

        if self._episodes is None:
            completions, failures = await generate(prompt.token_ids, seeds, limit, None, prompt.images), list[str]()
            self._unfinished -= len(seeds)
        else:
            specs = [EpisodeSpec(prompt, seed, seeds[0], limit, generate) for seed in seeds]
            shared_ids, completions, failures = await self._episodes.play_group(specs, on_episode_end)
            prompt = replace(prompt, token_ids=shared_ids)
        tokenizer = self._settings.pretrained.tokenizer
        group = SampledGroup([_response(prompt, each, tokenizer) for each in completions], failures, {}, version)
        if rollout.step_info is not None and not self._settings.deterministic:
            self._scorer.add(group, rollout.step_info, may_block=self._episodes is not None)
        return group

    def _finished_shares(self) -> dict[int, Share]:
        finished = {}
        for number, share in list(self._shares.items()):
            if not share.is_complete or share.running:
                continue
            groups = {position: share.tasks[position].result() for position in sorted(share.tasks)}
            if not self._scorer.release(list(groups.values())):
                continue
            if share.rollout.is_ahead and (step_info := share.rollout.step_info):
                with self._timed("reward"):
                    for name in self._rewards.entries:
                        self._rewards.fill_in(name, list(groups.values()), step_info)
            seconds = self._seconds - self._shares.pop(number).seconds_before
            spent = {name: each / seconds.total() for name, each in seconds.items() if name != "generate"}
            finished[number] = Share(groups, spent)
        if finished and not self._shares:
            self._generator.clear_cache()  # or the next rollout's roundings would depend on this one
        return finished

    def _abort(self, is_stopping: bool) -> None:
        """Cancels all groups, and waits for their environments to close: only briefly if the run is told to stop."""
        tasks = [task for share in self._shares.values() for task in share.running]
        self._shares.clear()

        async def cancel(episodes: EpisodeRunner | None) -> None:
            # Code that blocks the loop may have made us leave it behind, with its tasks.
            own = [task for task in tasks if task.get_loop() is asyncio.get_running_loop()]
            for task in own:
                task.cancel()
            await asyncio.gather(*own, return_exceptions=True)
            if episodes is not None:
                await episodes.player.wait_for_cleanup()

        seconds = self._episodes.settings.timeout_seconds if self._episodes else CLOSING_SECONDS
        limit = CLOSING_SECONDS if is_stopping else seconds and 2 * seconds + CLOSING_SECONDS
        try:
            self._loop.run(cancel(self._episodes), Watchdog(limit))
        except WatchdogTimeout:
            log.warning("Some environments weren't closed in time.")

    def close(self) -> None:
        with ExitStack() as parts:
            if self._episodes is not None:
                parts.callback(self._episodes.player.close)
            parts.callback(self._loop.close)
            if self._shares:
                self._abort(is_stopping=True)


class EngineWorker(RolloutWorker):
    """The worker in an engine's process, which has rewards of its own."""

    def __init__(self, settings: RolloutSettings, plan: EnginePlan) -> None:
        episodes, _ = settings.episodes_and_format()
        engine = settings.generator.build_engine(plan, settings.pretrained, settings.eos_token_ids)
        rewards = RewardWorker(settings.rewards, settings.reward_context(torch.device("cuda" if plan.gpus else "cpu")))
        rewards.load()
        super().__init__(settings, engine, episodes, rewards)
        self._failed_transfer: Exception | None = None

    def work(self, stop_file: Path, orders: Sequence[Order], version: int) -> tuple[dict[int, Share], int]:
        """Takes on new orders in an engine, and works for a moment. Returns the finished shares and the room left.

        `version` numbers the weights that the engine has now. The work is given up if the run ends meanwhile.
        """
        if self._failed_transfer is not None:  # its weights are stale, so the trainer has to replace it
            raise self._failed_transfer
        shares = unless_stopped(stop_file, partial(self._work, orders, version, _ENGINE_CALL_SECONDS))
        for share in shares.values():
            set_decoder(share.groups.values(), None)  # it would take the tokenizer along
        return shares, self.room()

    def call_generator(self, method: str, *args: Any) -> None:
        """Calls one of the `Engine` methods, with which the trainer sends weights."""
        try:
            getattr(self._generator, method)(*args)
        except Exception as error:
            self._failed_transfer = self._failed_transfer or error
            raise

    def close(self) -> None:
        with closing(self._rewards):
            super().close()


def _response(prompt: Prompt, completion: Completion, tokenizer: PreTrainedTokenizerBase) -> Response:
    """Decodes a completion, and pairs it with the prompt that the model saw, which an environment may have replaced."""
    decode = partial(detokenize, tokenizer, keep_special_tokens=True)
    if (episode := completion.episode) is None:
        return Response(prompt, completion, reply_text(tokenizer, completion.spoken_ids), decode)
    if episode.opening is not None:
        content, text = episode.opening
        prompt = replace(prompt, content=content, text=text, images=images_in(content))
    return Response(prompt, completion, str(episode.turns[-1]["content"]), decode)
