"""`generator=hf`: samples with the transformers model, either the policy's own or a copy in an engine."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from pydantic import PositiveInt
from transformers import PreTrainedTokenizerBase

from rlhf import out_of_memory
from rlhf.errors import UserError
from rlhf.generators.base import EnginePlan, GeneratorSettings, stop_reason
from rlhf.generators.decode_loop import DecodeBatch, Drawn
from rlhf.generators.decoders import Prefix, Row, SharedPromptDecoder, TransformersCacheDecoder, own_cache_works
from rlhf.generators.prepacked import prepacked_weights
from rlhf.generators.transfer import HostMemorySender, unpack_bucket
from rlhf.kernels.backends import REFERENCE
from rlhf.models.full_weights import named_full_weights
from rlhf.models.language_model import LanguageModel
from rlhf.models.multimodal import tower_names
from rlhf.models.packing import FEWEST_SHARED, shared_ids
from rlhf.models.peft_layers import unwrapped
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.models.vision import FeatureCache
from rlhf.protocols import ColocatedGenerator, Engine, Handle, ProgressCallback, Ranks, WeightProvider, WeightSender
from rlhf.types import Completion, Request, WeightBucket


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
        self, plan: EnginePlan, policy: WeightProvider, engines: Sequence[Handle], ranks: Ranks, pretrained: Pretrained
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
        self.max_rows, self._max_cache_tokens = settings.max_rows, settings.max_cache_tokens
        self._usual_rows = settings.max_rows  # `max_rows` is lower for the rest of a rollout that ran out of memory
        self._most_rows = 0  # in any batch of this rollout
        self._rows: dict[Request, list[Row]] = {}  # of the unfinished requests
        self._waiting: deque[list[Row]] = deque()  # each list has one prefix, and joins the batch as a whole
        self._batch: DecodeBatch | None = None
        self._prepared = ExitStack()  # what has been done to the model for the sake of `_batch`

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
                self.clear_cache()
                del self._model

    @property
    def is_busy(self) -> bool:
        return bool(self._rows)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues the requests by length, which saves padding. Equal prompts are computed once."""
        alike: dict[tuple[object, ...], list[Row]] = {}
        for request in sorted(requests, key=lambda each: (len(each.prompt_ids), each.prompt_ids, each.seeds)):
            rows = alike.setdefault((*request.prompt_ids, *request.sampling.items()), [])
            prefix = rows[0].prefix if rows else Prefix(np.array(request.prompt_ids))
            limit = request.max_tokens or self._settings.max_new_tokens
            self._rows[request] = [Row(request, seed, limit, prefix) for seed in request.seeds]
            rows += self._rows[request]
        for rows in alike.values():
            self._waiting += self._pieces(rows)

    def _pieces(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Splits a prompt's rows if they are too many for one batch. Each piece gets a prefix of its own."""
        token_ids, limit = rows[0].prefix.token_ids, max(row.limit for row in rows)
        shared = len(token_ids) if self._model.paths.packed_attention else 0
        fitting = (self._batch_tokens(rows) - shared) // (limit + len(token_ids) - shared)
        size = max(1, min(self.max_rows, fitting))
        for start in range(0, len(rows), size):
            prefix = Prefix(token_ids)
            for row in rows[start : start + size]:
                row.prefix = prefix
            yield rows[start : start + size]

    def _batch_tokens(self, rows: Sequence[Row]) -> int:
        """Returns how many tokens the batch may take. Episodes leave half to those that wait for their environments."""
        is_halved = rows[0].request.keeps_cache and self._model.paths.packed_attention
        return self._max_cache_tokens // (2 if is_halved else 1)

    def step(self, advance: ProgressCallback) -> list[tuple[Request, list[Completion]]]:
        rows = list(self._batch.rows) if self._batch else []
        try:
            self._step(rows, advance)
            is_too_many = False
        except Exception as error:
            if not (is_too_many := out_of_memory.is_out_of_memory(error) and len(rows) > 1):
                raise
        self._most_rows = max(self._most_rows, len(rows))
        if is_too_many:
            self._halve_batch(rows)
        touched = dict.fromkeys(row.request for row in rows if row.stop_reason and row.request in self._rows)
        ended = [request for request in touched if all(row.stop_reason for row in self._rows[request])]
        results = [(request, list(map(self._completion, self._rows.pop(request)))) for request in ended]
        if not self._rows:
            self.max_rows, self._most_rows = self._usual_rows, 0
        return results

    def _step(self, rows: list[Row], advance: ProgressCallback) -> None:
        """Lets waiting rows join the batch, adds them to `rows`, and draws the next tokens."""
        # Inference mode saves time in each operation, which replaying a graph does anyway. A model on the plain path
        # may keep tensors that it makes, and autograd would later refuse those.
        paths, is_cpu = self._model.paths, self._model.network.device.type == "cpu"
        use_inference_mode = paths.packed_attention and is_cpu and paths.kernels.decoding == REFERENCE
        with torch.inference_mode(use_inference_mode), torch.no_grad(), self._model.autocast():
            batch = self._batch = self._batch or self._new_batch()
            batch.drop_ended()  # those that were aborted
            if joining := self._take_joining(batch.rows):
                rows[:0] = joining
                sampling = self._settings.model_copy(update=joining[0].request.sampling)
                self._record(joining, batch.admit(joining, sampling, partial(advance, 0)), advance)
                batch.drop_ended()
            if batch.rows:
                self._record(batch.rows, batch.draw(), advance)
                batch.drop_ended()

    def _halve_batch(self, rows: list[Row]) -> None:
        """Queues the rows of a batch that ran out of memory again. A row's tokens don't depend on its batch."""
        self.max_rows, self._max_cache_tokens = len(rows) // 2, max(1, self._max_cache_tokens // 2)
        # The few long rows that are left at the end of a rollout say little of how many short ones fit.
        self._usual_rows = self._most_rows // 2
        out_of_memory.log.warning("Generation ran out of memory, and goes on with %d responses at once.", self.max_rows)
        unstarted = [row for row in rows if not row.token_ids and not row.stop_reason]
        alike = [list(same) for _, same in itertools.groupby(unstarted, lambda row: id(row.prefix))]
        self._waiting = deque(piece for same in (*alike, *self._waiting) for piece in self._pieces(same))
        self._start_over([row for row in rows if row.token_ids])
        out_of_memory.free_memory()

    def _new_batch(self) -> DecodeBatch:
        model = self._model
        self._prepared.enter_context(unwrapped(model.network))
        self._prepared.enter_context(prepacked_weights(model))
        if model.paths.packed_attention:
            decoder = SharedPromptDecoder(model, self._max_cache_tokens)
            return DecodeBatch(decoder, model.network.device, model.routing if self._settings.replay_routing else None)
        return DecodeBatch(TransformersCacheDecoder(model, self._own_cache_works), model.network.device)

    @cached_property
    def _own_cache_works(self) -> bool:
        return own_cache_works(self._model)

    def _take_joining(self, running: list[Row]) -> list[Row]:
        """Takes rows from the head of the queue, as many as fit within `max_rows` and `max_cache_tokens`."""
        pieces: list[list[Row]] = []
        rows = list(running)
        while self._waiting and (not rows or self._fits([*rows, *self._waiting[0]])):
            pieces.append(self._waiting.popleft())
            rows += pieces[-1]
        for first, *_ in pieces:
            prefix = first.prefix
            # What it shares with the next in the queue, such as a system prompt, is kept for that one.
            shared = shared_ids(prefix.token_ids, self._waiting[0][0].prefix.token_ids) if self._waiting else 0
            prefix.keep = len(prefix.token_ids) if first.request.keeps_cache else shared * (shared >= FEWEST_SHARED)
        return rows[len(running) :]

    def _fits(self, rows: list[Row]) -> bool:
        if not self._model.paths.packed_attention or len(rows) > self.max_rows:
            return False
        prefixes = {row.prefix for row in rows}
        prompts = max(len(prefixes), *(prefix.number + 1 for prefix in prefixes))
        tokens = prompts * max(len(prefix.token_ids) for prefix in prefixes)
        tokens += len(rows) * max(row.max_own_tokens for row in rows)
        return tokens <= self._batch_tokens(rows) and rows[0].request.sampling == rows[-1].request.sampling

    def _record(self, rows: Sequence[Row], step: Drawn, advance: ProgressCallback) -> None:
        """Appends the tokens that were drawn to each row, until it ends."""
        progress = 0
        for row, routes in zip(rows, () if step.routes is None else step.routes.short().cpu().numpy(), strict=False):
            row.routes |= dict(enumerate(routes, len(row.token_ids)))
        for row, drawn, sampled in zip(rows, step.tokens.tolist(), step.logprobs.tolist(), strict=True):
            stop, before = self._settings.stop if row.request.stop is None else row.request.stop, len(row.token_ids)
            for token, logprob in zip(drawn, sampled, strict=True):
                if not math.isfinite(logprob):
                    raise UserError(
                        "The model's logits are not finite. Check its weights, or start anew at a lower optimizer.lr."
                    )
                row.token_ids.append(token)
                row.logprobs.append(logprob)
                reason = stop_reason(row.token_ids, self._eos_token_ids, stop, self._tokenizer)
                row.stop_reason = reason or ("length" if len(row.token_ids) == row.limit else None)
                if row.stop_reason:
                    break
            row.has_run_on = len(row.token_ids) < before + len(drawn)
            progress += (row.limit if row.stop_reason else len(row.token_ids)) - before
        advance(progress)

    def abort(self, request: Request) -> None:
        for row in self._rows.pop(request, []):
            row.stop_reason = "length"
        self._waiting = deque(filter(None, ([row for row in rows if not row.stop_reason] for rows in self._waiting)))

    def clear_cache(self) -> None:
        self._start_over(self._batch.rows if self._batch else [])

    def _start_over(self, rows: Sequence[Row]) -> None:
        """Drops the batch, and queues those of its rows that haven't ended, with their tokens as part of the prompt."""
        interrupted = [row for row in rows if row.stop_reason is None]
        for row in sorted(interrupted, key=lambda row: row.request.prompt_ids, reverse=True):
            row.prefix = Prefix(np.array(row.request.prompt_ids + row.token_ids))
            self._waiting.appendleft([row])
        self._batch = None
        self._prepared.close()

    def _completion(self, row: Row) -> Completion:
        assert row.stop_reason is not None
        routes = None
        if self._settings.replay_routing:
            unknown = np.full((len(self._model.routing.layers), self._model.routing.top_k), -1)
            routes = [row.routes.get(number, unknown) for number in range(len(row.token_ids))]
        return Completion(row.token_ids, row.logprobs, row.stop_reason, routes=routes)


class HFEngine(HFGenerator):
    """A generator in a process of its own. It has its own copy of the model, into which any adapter is merged."""

    def __init__(
        self, settings: HFGeneratorSettings, plan: EnginePlan, pretrained: Pretrained, eos_token_ids: Sequence[int]
    ) -> None:
        super().__init__(settings, pretrained.tokenizer, eos_token_ids)
        files = Pretrained(pretrained.settings.frozen())
        self._model = LanguageModelSpec(files).load(torch.device("cuda" if plan.gpus else "cpu"), plan.dtype)
        self._tower_names = tower_names(self._model.network)
        self._cache_bytes = files.settings.image_cache_gb * 1e9

    def begin_weights(self) -> None:
        self.clear_cache()
        self._tensors = self._model.network.state_dict()

    def take_weights(self, bucket: WeightBucket) -> None:
        for name, tensor in unpack_bucket(bucket):
            self._tensors[name].copy_(tensor)
            if name in self._tower_names and (vision := self._model.vision):  # its cached features are now stale
                self._model.vision = replace(vision, cache=FeatureCache(self._cache_bytes))

    def end_weights(self) -> None:
        del self._tensors

    def sleep(self) -> None:
        """Does nothing, since this engine never shares a trainer's device and has no memory to give back."""
