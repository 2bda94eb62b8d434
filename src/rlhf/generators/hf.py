"""`generator=hf`: samples with the transformers model, either the policy's own or a copy in an engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from transformers import PreTrainedTokenizerBase

from rlhf.generators.base import EnginePlan, GeneratorSettings, stop_reason
from rlhf.generators.decode_loop import DecodeBatch, decode
from rlhf.generators.decoders import Decoder, SharedPromptDecoder, TransformersCacheDecoder
from rlhf.generators.prepacked import prepacked_weights
from rlhf.generators.transfer import HostMemorySender, unpack_bucket
from rlhf.models.full_weights import named_full_weights
from rlhf.models.language_model import LanguageModel
from rlhf.models.peft_layers import unwrapped
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import ColocatedGenerator, Engine, Handle, ProgressCallback, Ranks, WeightProvider, WeightSender
from rlhf.types import Completion, Request, StopReason, WeightBucket


class HFGeneratorSettings(GeneratorSettings):
    """The keys of `generator=hf`."""

    name = "hf"

    max_rows: PositiveInt
    max_cache_tokens: PositiveInt

    def build_colocated(
        self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]
    ) -> ColocatedGenerator | None:
        return HFGenerator(self, tokenizer, eos_token_ids)

    def build_engine(self, plan: EnginePlan, pretrained: Pretrained, eos_token_ids: Sequence[int]) -> Engine:
        return HFEngine(self, plan, pretrained, eos_token_ids)

    def build_weight_sender(
        self, plan: EnginePlan, policy: WeightProvider, engines: Sequence[Handle], ranks: Ranks
    ) -> WeightSender:
        return HostMemorySender(partial(named_full_weights, policy, plan.dtype, False), engines, ranks)


class HFGenerator:
    """A generator that shares the trainer's process and weights, so nothing has to be sent to it."""

    _policy: WeightProvider
    _model: LanguageModel

    def __init__(
        self, settings: HFGeneratorSettings, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)

    def load_weights(self, policy: WeightProvider) -> None:
        self._policy = policy

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Holds a whole copy of the policy while the block runs, which gathers its weights if they are sharded."""
        with self._policy.replica() as model:
            assert isinstance(model, LanguageModel)
            self._model = model
            try:
                yield
            finally:
                del self._model

    def generate(
        self, requests: Sequence[Request], advance: ProgressCallback, changes: Mapping[str, Any] | None = None
    ) -> list[list[Completion]]:
        """Returns a completion for each seed of each request. `changes` overrides settings for this call."""
        settings = self._settings.model_copy(update=changes)
        completions: list[list[Completion]] = [[] for _ in requests]
        # Inference mode saves time in each operation, which CUDA graphs already do on a GPU. A model on the plain path
        # may keep tensors that it makes, and autograd would later refuse those.
        use_inference_mode = self._model.paths.packed_attention and self._model.network.device.type == "cpu"
        with (
            torch.inference_mode(use_inference_mode),
            torch.no_grad(),
            self._model.autocast(),
            unwrapped(self._model.network),
            prepacked_weights(self._model),
        ):
            for batch in self._decode_batches(requests, settings):
                rows = iter(self._decode([piece for _, piece in batch], settings, advance))
                for index, piece in batch:
                    completions[index].extend(next(rows) for _ in piece.seeds)
        return completions

    def _decode_batches(
        self, requests: Sequence[Request], settings: HFGeneratorSettings
    ) -> Iterator[list[tuple[int, Request]]]:
        """Yields the requests to decode together, each with its index, within `max_rows` and `max_cache_tokens`.

        A request with too many seeds is split. Prompts of similar length share a batch, which saves padding.
        """
        shares_prompts = self._model.paths.packed_attention
        batch: list[tuple[int, Request]] = []
        for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt_ids)):
            tokens_per_prompt = len(request.prompt_ids) if shares_prompts else 0
            tokens_per_row = settings.max_new_tokens + (0 if shares_prompts else len(request.prompt_ids))
            max_rows = max(1, min(settings.max_rows, (settings.max_cache_tokens - tokens_per_prompt) // tokens_per_row))
            for start in range(0, len(request.seeds), max_rows):
                piece = replace(request, seeds=request.seeds[start : start + max_rows])
                rows = len(piece.seeds) + sum(len(other.seeds) for _, other in batch)
                tokens = (len(batch) + 1) * tokens_per_prompt + rows * tokens_per_row
                if batch and (not shares_prompts or rows > settings.max_rows or tokens > settings.max_cache_tokens):
                    yield batch
                    batch = []
                batch.append((index, piece))
        if batch:
            yield batch

    def _decode(
        self, requests: list[Request], settings: HFGeneratorSettings, advance: ProgressCallback
    ) -> list[Completion]:
        limit = max(request.max_tokens or settings.max_new_tokens for request in requests)
        decoder: Decoder
        if self._model.paths.packed_attention:
            decoder = SharedPromptDecoder(self._model, requests, limit)
        else:
            decoder = TransformersCacheDecoder(self._model, *requests)
        seeds = [seed for request in requests for seed in request.seeds]
        owners = [request for request in requests for _ in request.seeds]
        batch = DecodeBatch(decoder, seeds, settings)
        return decode(batch, limit, lambda row, token_ids: self._stop_reason(owners[row], token_ids), advance)

    def _stop_reason(self, request: Request, token_ids: list[int]) -> StopReason | None:
        stop = self._settings.stop if request.stop is None else request.stop
        reason = stop_reason(token_ids, self._eos_token_ids, stop, self._tokenizer)
        return reason or ("length" if len(token_ids) == request.max_tokens else None)


class HFEngine(HFGenerator):
    """A generator in a process of its own. It has its own copy of the model, into which any adapter is merged."""

    def __init__(
        self, settings: HFGeneratorSettings, plan: EnginePlan, pretrained: Pretrained, eos_token_ids: Sequence[int]
    ) -> None:
        super().__init__(settings, pretrained.tokenizer, eos_token_ids)
        files = Pretrained(pretrained.settings.frozen())
        self._model = LanguageModelSpec(files).load(torch.device("cuda" if plan.gpus else "cpu"), plan.dtype)

    def begin_weights(self) -> None:
        self._tensors = self._model.network.state_dict()

    def take_weights(self, bucket: WeightBucket) -> None:
        for name, tensor in unpack_bucket(bucket):
            self._tensors[name].copy_(tensor)

    def end_weights(self) -> None:
        del self._tensors

    def sleep(self) -> None:
        """Does nothing, since this engine never shares a trainer's device and has no memory to give back."""
