"""From prompts to responses, with the work shared out among the ranks."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import decoded
from rlhf.models.passes import balanced
from rlhf.protocols import Advance, Generator, Progress, Ranks
from rlhf.rollout.episodes import Episodes
from rlhf.seeds import derive_seed
from rlhf.types import Completion, Metrics, Prompt, Request, Response


@dataclass(frozen=True)
class Sampler:
    generator: Generator
    episodes: Episodes | None
    tokenizer: PreTrainedTokenizerBase
    ranks: Ranks
    progress: Progress
    max_new_tokens: int
    seed: int

    def __call__(
        self, prompts: Mapping[int, Prompt], samples: int, place: tuple[int | str, ...], sampling: Mapping[str, Any]
    ) -> list[Response]:
        """Seeds follow from `place` and each prompt's key. A rank takes whole prompts, so each is computed once."""
        work = [
            (prompt, [derive_seed(self.seed, *place, row, sample) for sample in range(samples)])
            for row, prompt in prompts.items()
        ]
        budget = samples * sampling.get("max_new_tokens", self.max_new_tokens)
        shares = balanced([len(prompt.token_ids) + budget for prompt, _ in work], self.ranks.size)
        mine = [work[row] for row in shares[self.ranks.index]]
        with self.progress.phase("generate", budget * len(mine)) as advance, self.generator.awake():
            done = self.ranks.gather(lambda: self._complete(mine, advance, sampling))
        by_row = dict(zip(itertools.chain(*shares), itertools.chain(*done), strict=True))
        responses, verbatim = [], partial(decoded, self.tokenizer, special_too=True)
        for row, (given, _) in enumerate(work):
            prompt = replace(given, token_ids=by_row[row][0])
            responses += [Response(_opened(prompt, each), each, self._text(each), verbatim) for each in by_row[row][1]]
        return responses

    def _complete(
        self, work: Sequence[tuple[Prompt, list[int]]], advance: Advance, sampling: Mapping[str, Any]
    ) -> list[tuple[list[int], list[Completion]]]:
        if self.episodes is not None:
            limit = sampling.get("max_new_tokens", self.max_new_tokens)
            return self.episodes.play(work, self.generator, sampling, limit, advance)
        drawn = self.generator.generate([Request(prompt.token_ids, seeds) for prompt, seeds in work], advance, sampling)
        return [(prompt.token_ids, group) for (prompt, _), group in zip(work, drawn, strict=True)]

    def _text(self, completion: Completion) -> str:
        if completion.episode is not None:
            return str(completion.episode.turns[-1]["content"])
        return decoded(self.tokenizer, completion.spoken_ids)

    def close(self) -> None:
        if self.episodes is not None:
            self.episodes.close()


def _opened(prompt: Prompt, completion: Completion) -> Prompt:
    opening = completion.episode and completion.episode.opening
    return replace(prompt, content=opening[0], text=opening[1]) if opening else prompt


def measures(responses: Sequence[Response]) -> Metrics:
    """Lengths count the tokens that were sampled."""
    tokens = sum(len(response.completion.logprobs) for response in responses)
    finished = sum(response.completion.finished for response in responses)
    metrics: Metrics = {
        "response_tokens": tokens,
        "response_length": tokens / len(responses),
        "finished": finished / len(responses),
    }
    episodes = [
        {**episode.metrics, "turns": sum(turn["role"] == "assistant" for turn in episode.turns)}
        for response in responses
        if (episode := response.completion.episode)
    ]
    for name in dict.fromkeys(itertools.chain(*episodes)):
        metrics[f"environment/{name}"] = statistics.fmean(episode[name] for episode in episodes if name in episode)
    return metrics


def turns_of(response: Response) -> dict[str, Any]:
    """An episode's columns in a line of samples or outputs."""
    if (episode := response.completion.episode) is None:
        return {}
    turns = {"turns": [turn | {"trained": turn["role"] == "assistant"} for turn in episode.turns]}
    return turns if episode.opening is None else {"prompt": response.prompt.content, **turns}
