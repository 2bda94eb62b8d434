"""One share of a rollout, with no word to any other process: in a rank, or in an engine's process."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import detokenize, reply_text
from rlhf.protocols import Generator, ProgressCallback
from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.episodes import Episodes
from rlhf.rollout.shutdown import unless_stopped
from rlhf.types import Completion, Prompt, Request, Response, Scores, StepInfo

Work = Sequence[tuple[Prompt, list[int]]]  # prompts and their seeds
Drawn = list[tuple[list[int], list[Completion]]]  # for each: the ids that all its responses follow, and these


@dataclass(frozen=True)
class Worker:
    generator: Generator
    episodes: Episodes | None
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    reward: WeightedRewards | None = None

    def complete(self, work: Work, sampling: Mapping[str, Any], advance: ProgressCallback = lambda _: None) -> Drawn:
        if self.episodes is not None:
            limit = sampling.get("max_new_tokens", self.max_new_tokens)
            return self.episodes.play(work, self.generator, sampling, limit, advance)
        drawn = self.generator.generate([Request(prompt.token_ids, seeds) for prompt, seeds in work], advance, sampling)
        return [(prompt.token_ids, group) for (prompt, _), group in zip(work, drawn, strict=True)]

    def complete_and_score(self, work: Work, step_info: StepInfo) -> tuple[Drawn, dict[str, Scores]]:
        assert self.reward is not None
        drawn = self.complete(work, {})
        return drawn, self.reward.score_entries(responses_of(work, drawn, self.tokenizer), step_info)

    def run(self, stop_file: Path, method: str, *args: Any) -> Any:
        """Calls one of the methods above in an engine's process, and gives it up if the run ends meanwhile."""
        return unless_stopped(stop_file, partial(getattr(self, method), *args))

    def engine(self, method: str, *args: Any) -> None:
        getattr(self.generator, method)(*args)

    def is_idle(self) -> bool:
        return True

    def close(self) -> None:
        with ExitStack() as parts:
            for part in (self.reward, self.episodes):
                if part is not None:
                    parts.callback(part.close)


def responses_of(work: Work, drawn: Drawn, tokenizer: PreTrainedTokenizerBase) -> list[Response]:
    def text(completion: Completion) -> str:
        if completion.episode is not None:
            return str(completion.episode.turns[-1]["content"])
        return reply_text(tokenizer, completion.spoken_ids)

    responses, verbatim = [], partial(detokenize, tokenizer, keep_special_tokens=True)
    for (given, _), (prompt_ids, completions) in zip(work, drawn, strict=True):
        prompt = replace(given, token_ids=prompt_ids)
        responses += [Response(_opened(prompt, each), each, text(each), verbatim) for each in completions]
    return responses


def _opened(prompt: Prompt, completion: Completion) -> Prompt:
    opening = completion.episode and completion.episode.opening
    return replace(prompt, content=opening[0], text=opening[1]) if opening else prompt
