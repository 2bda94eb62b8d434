"""Generates with the policy's own transformers model, in the trainer's process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveInt
from transformers import PreTrainedTokenizerBase

from rlhf.generators.base import GeneratorSettings
from rlhf.generators.decoders import Decoder, SharedPromptDecoder, StockDecoder
from rlhf.generators.prepacked import prepacked_weights
from rlhf.generators.wave import Wave, decode
from rlhf.models.language_model import LanguageModel
from rlhf.protocols import Advance, Weights
from rlhf.types import Completion, Request, StopReason


class HFGeneratorSettings(GeneratorSettings):
    name = "hf"

    max_rows: PositiveInt
    max_cache_tokens: PositiveInt

    def build(self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]) -> "HFGenerator":
        return HFGenerator(self, tokenizer, eos_token_ids)


class HFGenerator:
    _policy: Weights
    _model: LanguageModel

    def __init__(
        self, settings: HFGeneratorSettings, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)

    def load_weights(self, policy: Weights) -> None:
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
    def generate(
        self, requests: Sequence[Request], advance: Advance, changes: Mapping[str, Any] | None = None
    ) -> list[list[Completion]]:
        settings = self._settings.model_copy(update=changes)
        completions: list[list[Completion]] = [[] for _ in requests]
        with self._model.autocast(), prepacked_weights(self._model):
            for wave in self._waves(requests, settings):
                rows = iter(self._decode([piece for _, piece in wave], settings, advance))
                for index, piece in wave:
                    completions[index].extend(next(rows) for _ in piece.seeds)
        return completions

    def _waves(self, requests: Sequence[Request], settings: HFGeneratorSettings) -> Iterator[list[tuple[int, Request]]]:
        """Rows to decode together, within both limits. Prompts of like length share a wave, to save padding."""
        shared = self._model.paths.packed_attention
        wave: list[tuple[int, Request]] = []
        for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt_ids)):
            once, each = (len(request.prompt_ids), 0) if shared else (0, len(request.prompt_ids))
            each += settings.max_new_tokens
            most = max(1, min(settings.max_rows, (settings.max_cache_tokens - once) // each))
            for start in range(0, len(request.seeds), most):
                piece = replace(request, seeds=request.seeds[start : start + most])
                rows = len(piece.seeds) + sum(len(other.seeds) for _, other in wave)
                tokens = (len(wave) + 1) * once + rows * each
                if wave and (not shared or rows > settings.max_rows or tokens > settings.max_cache_tokens):
                    yield wave
                    wave = []
                wave.append((index, piece))
        if wave:
            yield wave

    def _decode(self, requests: list[Request], settings: HFGeneratorSettings, advance: Advance) -> list[Completion]:
        limit = max(request.max_tokens or settings.max_new_tokens for request in requests)
        decoder: Decoder
        if self._model.paths.packed_attention:
            decoder = SharedPromptDecoder(self._model, requests, limit)
        else:
            decoder = StockDecoder(self._model, *requests)
        seeds = [seed for request in requests for seed in request.seeds]
        owners = [request for request in requests for _ in request.seeds]
        wave = Wave(decoder, seeds, settings)
        return decode(wave, limit, lambda row, token_ids: self._stop_reason(owners[row], token_ids), advance)

    def _stop_reason(self, request: Request, token_ids: list[int]) -> StopReason | None:
        if token_ids[-1] in self._eos_token_ids:
            return "eos"
        if stop := self._settings.stop if request.stop is None else request.stop:
            # A token is at least a byte. One more is decoded because decoders strip a leading space.
            length = 1 + max(len(text.encode()) for text in stop)
            tail = self._tokenizer.decode(token_ids[-length:], clean_up_tokenization_spaces=False)
            if any(text in tail for text in stop):
                return "stop"
        return "length" if len(token_ids) == request.max_tokens else None
