"""Plays a prompt's episodes, each as a coroutine that waits for nothing but its own turns and its own environment."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlhf.environments.base import EnvironmentSettings
from rlhf.environments.contexts import Transcript
from rlhf.environments.players import EpisodeSpec, Player
from rlhf.environments.runner import EnvironmentRunner
from rlhf.errors import UserError
from rlhf.types import Completion, shared_length
from rlhf.user_code.event_loop import gather_or_cancel


@dataclass
class EpisodeRunner:
    """Plays episodes, at most `environment.concurrency` at a time."""

    settings: EnvironmentSettings
    player: Player
    runner: EnvironmentRunner

    def __post_init__(self) -> None:
        self._slots = asyncio.Semaphore(self.settings.concurrency)

    async def play_group(
        self, specs: Sequence[EpisodeSpec], on_end: Callable[[], None]
    ) -> tuple[list[int], list[Completion], list[str]]:
        """Returns the ids that all the episodes begin with, what follows in each, and why any have failed."""
        outcomes: dict[int, Transcript | str] = {}

        async def play(number: int, spec: EpisodeSpec) -> None:
            await self._slots.acquire()
            try:
                outcomes[number] = await self.player.play(spec)
            except UserError as error:
                if not self.settings.max_failed_share:
                    raise UserError(
                        f"{error}\nTo go on in spite of failures, set environment.max_failed_share."
                    ) from error
                outcomes[number] = str(error)
            self._slots.release()  # not after an error that ends the run, so that no further episode begins
            on_end()

        await gather_or_cancel([play(number, spec) for number, spec in enumerate(specs)])
        ordered = [outcomes[number] for number in range(len(specs))]
        played = [each for each in ordered if isinstance(each, Transcript)]
        openings = [each.turns[0][0].token_ids for each in played] or [specs[0].prompt.token_ids]
        if not (shared := shared_length(*openings)):
            raise UserError(
                f"{specs[0].prompt.origin}: this row's episodes have openings with no first token in common. "
                "Draw what is random from the task's seed."
            )
        failures = [each for each in ordered if isinstance(each, str)]
        return openings[0][:shared], [each.completion(specs[0].prompt, shared) for each in played], failures
