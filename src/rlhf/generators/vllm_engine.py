"""Wraps vLLM as an engine that takes and returns token ids, and can be sent new weights.

We step vLLM's engine ourselves, as its `AsyncLLM` does in a process of its own. Requests join between any two steps all
the same, but which step they join doesn't depend on timing, so a synchronous run can be repeated.
"""

import copy
import importlib.util
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from rlhf.errors import UserError, did_you_mean
from rlhf.generators.base import GeneratorSettings, SamplingSettings, stop_reason
from rlhf.generators.vllm_adapter import ReceivedAdapter
from rlhf.generators.vllm_images import PromptInputs, resize_with_pillow
from rlhf.models.multimodal import is_multimodal
from rlhf.models.pretrained import Pretrained
from rlhf.models.routing import Routing
from rlhf.protocols import ProgressCallback
from rlhf.types import Completion, Request, WeightBucket


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuses an argument that this release of vLLM doesn't have, with the nearest name."""
    known = {*inspect.signature(EngineArgs).parameters, *inspect.signature(LLM).parameters}
    if unknown := sorted(arguments.keys() - known):
        raise UserError(f"generator.options: vLLM has no argument {unknown[0]}.{did_you_mean(unknown[0], known)}")


def _start(arguments: Mapping[str, Any], pretrained: Pretrained) -> Any:
    """Starts vLLM, and refuses a model whose images it would show in another way than the trainer does."""
    check_arguments(arguments)
    path, sees_images = pretrained.settings.path, pretrained.settings.sees_images
    if sees_images:
        resize_with_pillow(arguments)
    try:
        llm = LLM(**arguments)
    except (ImportError, ValueError) as error:  # vLLM imports a model in another process, and only logs the cause
        is_import = isinstance(error, ImportError) or "failed to be inspected" in str(error)
        if is_import and is_multimodal(pretrained.config) and importlib.util.find_spec("torchvision") is None:
            raise UserError(
                f"vLLM can't import its code for {path}. Many of its multimodal models need torchvision, which isn't "
                "installed.\nInstall the torchvision that fits your torch, or choose generator=hf."
            ) from error
        raise
    if sees_images and (backend := llm.collective_rpc("backend_that_masks_images")[0]):
        raise UserError(
            f"In {path} an image's tokens also attend to its later ones, which vLLM's attention backend {backend} "
            "can't do.\nChoose generator=hf."
        )
    return llm


class VLLMEngine:
    """An engine that samples with vLLM, in a process of its own."""

    def __init__(
        self,
        settings: GeneratorSettings,
        arguments: Mapping[str, Any],
        pretrained: Pretrained,
        eos_token_ids: Sequence[int],
        takes_adapter: bool,
    ) -> None:
        self._settings = settings
        self._adapter = ReceivedAdapter(pretrained.settings.lora) if takes_adapter else None
        self._lora_request: Any = None
        self._tokenizer = pretrained.tokenizer
        self._sees_images = pretrained.settings.sees_images
        self._eos_token_ids = frozenset(eos_token_ids)
        self._routed_layers = (
            Routing(pretrained.meta_network(copy.deepcopy(pretrained.config))).layers if settings.replay_routing else []
        )
        self._llm = _start(arguments, pretrained)
        self.on_workers("temper_logits", settings.temperature)
        self._engine = self._llm.llm_engine
        self._inputs = PromptInputs(self._llm.renderer)
        self.max_rows: int = self._engine.vllm_config.scheduler_config.max_num_seqs
        self._ids = map(str, itertools.count())
        self._running: dict[str, tuple[Request, Any]] = {}  # with their `SamplingParams`, by vLLM's request id
        self._completions: dict[Request, dict[str, Completion | None]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._completions)

    def submit(self, requests: Sequence[Request]) -> None:
        """Sends vLLM one request a response, so that each has its own seed. The prefix cache shares their prompt."""
        for request in sorted(requests, key=lambda each: (each.prompt_ids, each.seeds)):
            settings = self._settings.model_copy(update=request.sampling)
            inputs = self._inputs(request.prompt_ids, request.images)
            self._completions[request] = dict.fromkeys(itertools.islice(self._ids, len(request.seeds)))
            for name, seed in zip(self._completions[request], request.seeds, strict=True):
                self._running[name] = request, (sampling := self._sampling_params(settings, request, seed))
                self._engine.add_request(name, inputs, sampling, lora_request=self._lora_request)

    def step(self, advance: ProgressCallback) -> list[tuple[Request, list[Completion]]]:
        ended = []
        for output in self._engine.step():
            request, sampling = self._running.pop(output.request_id)
            self._completions[request][output.request_id] = self._to_completion(output, request, sampling)
            advance(sampling.max_tokens)
            if all(self._completions[request].values()):
                ended.append((request, list(filter(None, self._completions.pop(request).values()))))
        return ended

    def abort(self, request: Request) -> None:
        self._engine.abort_request(
            [name for name in self._completions.pop(request, ()) if self._running.pop(name, None)]
        )

    def clear_cache(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept its prefix cache, which may be of old weights.")
        if self._sees_images:
            self._engine.reset_encoder_cache()

    def _sampling_params(self, settings: SamplingSettings, request: Request, seed: int) -> Any:
        stop = list(settings.stop if request.stop is None else request.stop)
        return SamplingParams(
            seed=seed,
            temperature=settings.temperature / self._settings.temperature,  # the logits are tempered already
            top_p=settings.top_p,
            top_k=settings.top_k or 0,
            max_tokens=request.max_tokens or settings.max_new_tokens,
            ignore_eos=True,
            stop_token_ids=sorted(self._eos_token_ids),
            stop=stop,
            detokenize=bool(stop),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _to_completion(self, output: Any, request: Request, sampling: Any) -> Completion:
        """Converts vLLM's output, and raises an error if a full cache cut the response short."""
        (sampled,) = output.outputs
        token_ids = list(sampled.token_ids)
        logprobs = [found[token].logprob for token, found in zip(token_ids, sampled.logprobs, strict=True)]
        reason = stop_reason(token_ids, self._eos_token_ids, sampling.stop, self._tokenizer) if token_ids else None
        if reason is None and sampled.finish_reason == "stop":
            reason = "stop"
        if reason is None and len(token_ids) < sampling.max_tokens:
            raise UserError(
                f"vLLM cut a response off after {len(token_ids)} tokens, with a prompt of {len(request.prompt_ids)}: "
                "its cache holds no more.\nRaise generator.tensor_parallel, or lower generator.max_new_tokens."
            )
        routes = None
        if self._routed_layers:  # vLLM gives a row for each token that it has read, and a column for every layer
            routes = sampled.routed_experts[-len(token_ids) :, self._routed_layers].astype(np.int16)
            routes[0] = -1
        return Completion(token_ids, logprobs, reason or "length", routes=routes)

    def on_workers(self, method: str, *args: Any) -> None:
        """Calls a method of vLLM's worker, or of our `WorkerExtension`, on each of the engine's GPUs."""
        self._llm.collective_rpc(method, args=args)

    def begin_weights(self) -> None:
        if self._engine.is_sleeping():
            self._llm.wake_up(["weights"])

    def take_weights(self, bucket: WeightBucket) -> None:
        if self._adapter is None:
            self.on_workers("take_bucket", bucket)
        else:
            self._adapter.take(bucket)

    def end_weights(self) -> None:
        if self._adapter is None:
            self.on_workers("finish_buckets")
        else:
            with self._adapter.written() as folder:  # under the old number, so that running responses get it too
                self._engine.add_lora(LoRARequest("policy", 1, folder, load_inplace=True))
            self._lora_request = LoRARequest("policy", 1, folder)
        if self._engine.is_sleeping():
            self._llm.wake_up()
        self.clear_cache()

    def sleep(self) -> None:
        """Gives the GPUs' memory back to the trainer. The weights are dropped, or kept on the host under an adapter."""
        self._llm.sleep(level=2 if self._adapter is None else 1)
