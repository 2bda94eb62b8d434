"""Generates with the policy's own transformers model, in the trainer's process."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from pydantic import PositiveInt
from transformers import PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.generators.decoders import Decoder, SharedPromptDecoder, StockDecoder
from rlhf.generators.prepacked import prepacked_weights
from rlhf.generators.sampling import sample
from rlhf.models.language_model import LanguageModel
from rlhf.protocols import Advance, Learner
from rlhf.types import Completion, Request, StopReason


class HFGeneratorSettings(GeneratorSettings):
    name = "hf"

    max_rows: PositiveInt
    max_cache_tokens: PositiveInt

    def build(self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]) -> "HFGenerator":
        return HFGenerator(self, tokenizer, eos_token_ids)


class HFGenerator:
    _policy: Learner
    _model: LanguageModel

    def __init__(
        self, settings: HFGeneratorSettings, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)
        # A token is at least a byte. One more is decoded because decoders strip a leading space.
        self._stop_tail = 1 + max((len(text.encode()) for text in settings.stop), default=0)

    def load_weights(self, policy: Learner) -> None:
        self._policy = policy

    @contextmanager
    def awake(self) -> Iterator[None]:
        with self._policy.replica() as model:
            assert isinstance(model, LanguageModel)
            self._model = model
            try:
                yield
            finally:
                del self._model

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], advance: Advance) -> list[list[Completion]]:
        completions: list[list[Completion]] = [[] for _ in requests]
        with self._model.autocast(keep_casts=True), prepacked_weights(self._model):
            for wave in self._waves(requests):
                rows = iter(self._decode([piece for _, piece in wave], advance))
                for index, piece in wave:
                    completions[index].extend(next(rows) for _ in piece.seeds)
        return completions

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[tuple[int, Request]]]:
        """Rows to decode together, within both limits. Prompts of like length share a wave, to save padding."""
        settings, shared = self._settings, self._model.paths.packed_attention
        wave: list[tuple[int, Request]] = []
        for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt_ids)):
            once, each = (len(request.prompt_ids), 0) if shared else (0, len(request.prompt_ids))
            each += settings.max_new_tokens
            most = max(1, min(settings.max_rows, (settings.max_cache_tokens - once) // each))
            for start in range(0, len(request.seeds), most):
                piece = Request(request.prompt_ids, request.seeds[start : start + most])
                rows = len(piece.seeds) + sum(len(other.seeds) for _, other in wave)
                tokens = (len(wave) + 1) * once + rows * each
                if wave and (not shared or rows > settings.max_rows or tokens > settings.max_cache_tokens):
                    yield wave
                    wave = []
                wave.append((index, piece))
        if wave:
            yield wave

    def _decode(self, requests: list[Request], advance: Advance) -> list[Completion]:
        limit = self._settings.max_new_tokens
        decoder: Decoder
        if self._model.paths.packed_attention:
            decoder = SharedPromptDecoder(self._model, requests, limit)
        else:
            decoder = StockDecoder(self._model, *requests)
        logits = decoder.prefill()
        seeds = torch.tensor([seed for request in requests for seed in request.seeds], device=logits.device)
        drafts: list[tuple[list[int], list[float]]] = [([], []) for _ in seeds]
        finished: dict[int, Completion] = {}
        active = list(range(len(seeds)))
        for position in range(limit):
            tokens, logprobs = sample(logits, seeds, position, self._settings)
            for row, token, logprob in zip(active, tokens.tolist(), logprobs.tolist(), strict=True):
                if not math.isfinite(logprob):
                    raise UserError(
                        "The model's logits are not finite. Check its weights, or start anew at a lower optimizer.lr."
                    )
                drafts[row][0].append(token)
                drafts[row][1].append(logprob)
                if reason := self._stop_reason(drafts[row][0]):
                    finished[row] = Completion(*drafts[row], reason)
            staying = _close_gaps([row not in finished for row in active])
            advance(len(staying) + (len(active) - len(staying)) * (limit - position))
            if not staying:
                break
            if len(staying) < len(active):
                rows = seeds.new_tensor(staying)
                decoder.keep(rows)
                active, seeds, tokens = [active[place] for place in staying], seeds[rows], tokens[rows]
            logits = decoder.step(tokens)
        return [finished[row] for row in range(len(drafts))]

    def _stop_reason(self, token_ids: list[int]) -> StopReason | None:
        if token_ids[-1] in self._eos_token_ids:
            return "eos"
        if self._settings.stop:
            tail = self._tokenizer.decode(token_ids[-self._stop_tail :], clean_up_tokenization_spaces=False)
            if any(text in tail for text in self._settings.stop):
                return "stop"
        return "length" if len(token_ids) == self._settings.max_new_tokens else None


def _close_gaps(alive: list[bool]) -> list[int]:
    """The places of the live rows. The last ones move into the gaps, so the cache copies only those."""
    count = sum(alive)
    spares = (place for place in range(count, len(alive)) if alive[place])
    return [place if alive[place] else next(spares) for place in range(count)]
