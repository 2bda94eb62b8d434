"""vLLM's engine, with token ids in and out."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from vllm import LLM, EngineArgs, SamplingParams

from rlhf.errors import UserError, did_you_mean
from rlhf.generators.base import EnginePlan, stop_reason
from rlhf.generators.transfer import expandable_segments_variable
from rlhf.generators.vllm import VLLMSettings
from rlhf.models.pretrained import Pretrained
from rlhf.models.sources import as_folder, source_of
from rlhf.protocols import Advance
from rlhf.types import Bucket, Completion, Request


def engine_arguments(settings: VLLMSettings, plan: EnginePlan, pretrained: Pretrained) -> dict[str, Any]:
    known = {*inspect.signature(EngineArgs).parameters, *inspect.signature(LLM).parameters}
    if unknown := sorted(settings.options.keys() - known):
        raise UserError(f"generator.options: vLLM has no argument {unknown[0]}.{did_you_mean(unknown[0], known)}")
    model, revision = as_folder(source_of(*pretrained.base), needs_weights=plan.is_tied is None)
    workers = plan.gpus or settings.tensor_parallel or 1
    arguments: dict[str, Any] = {
        "model": model,
        "revision": revision,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "tensor_parallel_size": workers,
        "distributed_executor_backend": "mp" if workers > 1 else "uni",
        "max_model_len": -1,  # the model's context, or what the cache can hold
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # not the model's own sampling settings
        "logprobs_mode": "raw_logprobs",
        "worker_extension_cls": "rlhf.generators.vllm_worker.Extension",
    }
    if plan.is_tied is not None:
        arguments |= {"load_format": "dummy", "hf_overrides": {"tie_word_embeddings": plan.is_tied}}
    if plan.gpus:
        arguments |= {"gpu_memory_utilization": plan.memory_share, "enable_sleep_mode": plan.is_shared}
    else:
        arguments |= {"enforce_eager": True}
    if plan.gpus > 1 and expandable_segments_variable(os.environ):
        arguments |= {"disable_custom_all_reduce": True}  # it shares buffers by CUDA IPC, which rejects such memory
    if backend := settings.transfer_backend(plan.gpus > 0, plan.is_shared):
        arguments |= {"weight_transfer_config": {"backend": backend}}
    overrides = arguments.get("hf_overrides", {}) | settings.options.get("hf_overrides", {})
    return arguments | settings.options | {"hf_overrides": overrides}


class VLLMEngine:
    def __init__(
        self, settings: VLLMSettings, plan: EnginePlan, pretrained: Pretrained, eos_token_ids: Sequence[int]
    ) -> None:
        self._settings = settings
        self._tokenizer = pretrained.tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)
        self._llm = LLM(**engine_arguments(settings, plan, pretrained))
        self.on_workers("temper_logits", settings.temperature)

    def generate(
        self, requests: Sequence[Request], advance: Advance, changes: Mapping[str, Any] | None = None
    ) -> list[list[Completion]]:
        """A request for each response, so that each has its own seed. The prefix cache shares their prompt."""
        settings = self._settings.model_copy(update=changes)
        rows = [(request, self._sampling(settings, request, seed)) for request in requests for seed in request.seeds]
        prompts: Any = [{"prompt_token_ids": request.prompt_ids} for request, _ in rows]
        outputs = self._llm.generate(prompts, [sampling for _, sampling in rows], use_tqdm=False)
        completions = (self._completion(output, *row) for output, row in zip(outputs, rows, strict=True))
        return [[next(completions) for _ in request.seeds] for request in requests]

    def _sampling(self, settings: VLLMSettings, request: Request, seed: int) -> Any:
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
        )

    def _completion(self, output: Any, request: Request, sampling: Any) -> Completion:
        (drawn,) = output.outputs
        token_ids = list(drawn.token_ids)
        logprobs = [found[token].logprob for token, found in zip(token_ids, drawn.logprobs, strict=True)]
        reason = stop_reason(token_ids, self._eos_token_ids, sampling.stop, self._tokenizer) if token_ids else None
        if reason is None and drawn.finish_reason == "stop":
            reason = "stop"
        if reason is None and len(token_ids) < sampling.max_tokens:
            raise UserError(
                f"vLLM cut a response off after {len(token_ids)} tokens, with a prompt of {len(request.prompt_ids)}: "
                "its cache holds no more.\nRaise generator.tensor_parallel, or lower generator.max_new_tokens."
            )
        return Completion(token_ids, logprobs, reason or "length")

    def on_workers(self, method: str, *args: Any) -> None:
        self._llm.collective_rpc(method, args=args)

    def begin_weights(self) -> None:
        if self._llm.llm_engine.is_sleeping():
            self._llm.wake_up(["weights"])

    def take_weights(self, bucket: Bucket) -> None:
        self.on_workers("take_bucket", bucket)

    def end_weights(self) -> None:
        self.on_workers("finish_buckets")
        if self._llm.llm_engine.is_sleeping():
            self._llm.wake_up()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which is of the old weights.")

    def sleep(self) -> None:
        """The weights go too, since the next rollout brings others."""
        self._llm.sleep(level=2)
