"""The settings of `generator=vllm` and `auto`. vLLM itself is imported only in the processes that use it."""

import copy
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from pydantic import PositiveInt, field_validator
from torch import Tensor

from rlhf.errors import UserError, require
from rlhf.generators.base import EnginePlan, GeneratorSettings
from rlhf.generators.hf import HFGeneratorSettings
from rlhf.generators.transfer import HostMemorySender, Stream, expandable_segments_variable
from rlhf.generators.vllm_adapter import adapter_room, adapter_weights
from rlhf.models.file_layout import FileNames
from rlhf.models.files import model_files
from rlhf.models.full_weights import named_full_weights
from rlhf.models.lora import LoraSettings
from rlhf.models.multimodal import is_multimodal, is_text_part
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Engine, Handle, Ranks, WeightProvider, WeightSender

_WEIGHTS_SHARE = 0.5  # of an engine's memory; the rest is for its cache
_RESERVED_OPTIONS = (
    "model",
    "tensor_parallel_size",
    "dtype",
    "load_format",
    "logprobs_mode",
    "worker_extension_cls",
    "hf_token",
)


class VLLMSettings(GeneratorSettings):
    """The keys of `generator=vllm`."""

    name = "vllm"

    tensor_parallel: PositiveInt | None
    transfer: Literal["auto", "host"]
    options: dict[str, Any]

    @field_validator("options")
    @classmethod
    def _has_no_reserved_option(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := [name for name in _RESERVED_OPTIONS if name in options]:
            raise UserError(f"generator.options.{taken[0]} follows from the run's other settings. Remove it.")
        return options

    def chosen(self, device: torch.device) -> GeneratorSettings:
        require("vllm", "vllm", "generator=vllm")
        if self.replay_routing and device.type == "cpu":
            raise UserError(
                "generator.replay_routing: vLLM reports its routing only from its V2 model runner, which it doesn't "
                "run on a CPU.\nChoose generator=hf, or set generator.replay_routing=false."
            )
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        return self

    def gpus_per_engine(self, pretrained: Pretrained, free_bytes: int, max_gpus: int) -> int:
        """Returns `tensor_parallel`, or else the fewest GPUs on which the bf16 weights leave room for the cache."""
        if self.tensor_parallel is not None:
            return self.tensor_parallel
        heads = pretrained.config.get_text_config().num_attention_heads
        size = 2 * pretrained.size.parameters
        possible = [count for count in range(1, max_gpus + 1) if max_gpus % count == 0 and heads % count == 0] or [1]
        return next((count for count in possible if size / count <= _WEIGHTS_SHARE * free_bytes), possible[-1])

    def transfer_backend(self, has_gpus: bool, is_shared: bool) -> Literal["ipc", "nccl"] | None:
        return None if self.transfer == "host" or not has_gpus else "ipc" if is_shared else "nccl"

    def adapter_room(
        self, pretrained: Pretrained, lora: LoraSettings, dtype: torch.dtype, has_gpus: bool
    ) -> int | None:
        has_kernels = not (has_gpus and dtype == torch.float32)  # vLLM's for GPUs take only 16 bits
        return adapter_room(pretrained, lora) if has_kernels and self.options.get("enable_lora", True) else None

    def _room_in(self, plan: EnginePlan, pretrained: Pretrained) -> int | None:
        """Returns `adapter_room` for an engine, unless that has no trainer to follow."""
        if plan.is_tied is None:
            return None
        return self.adapter_room(pretrained, pretrained.settings.lora, plan.dtype, plan.gpus > 0)

    def engine_arguments(self, plan: EnginePlan, pretrained: Pretrained) -> dict[str, Any]:
        """Returns the arguments of vLLM's `LLM`. The user's `generator.options` win over ours."""
        room = self._room_in(plan, pretrained)
        model, revision = model_files(*pretrained.base).as_folder(needs_weights=plan.is_tied is None or bool(room))
        workers = plan.gpus or self.tensor_parallel or 1
        arguments: dict[str, Any] = {
            "model": model,
            "revision": revision,
            "trust_remote_code": pretrained.settings.trust_remote_code,
            "dtype": str(plan.dtype).removeprefix("torch."),
            "tensor_parallel_size": workers,
            "distributed_executor_backend": "mp" if workers > 1 else "uni",
            "max_model_len": -1,  # the model's context, or what the cache can hold
            "enable_prefix_caching": True,
            "generation_config": "vllm",  # not the model's own sampling settings
            "logprobs_mode": "raw_logprobs",
            "worker_extension_cls": "rlhf.generators.vllm_worker.WorkerExtension",
        }
        if plan.is_tied is not None:
            tie = {"tie_word_embeddings": plan.is_tied}
            of_text = {"text_config": tie} if "text_config" in pretrained.config.sub_configs else {}
            arguments |= {"hf_overrides": tie | of_text}
            arguments |= {"enable_lora": True, "max_lora_rank": room} if room else {"load_format": "dummy"}
        if pretrained.settings.sees_images:
            arguments |= {
                "limit_mm_per_prompt": {"video": 0, "audio": 0},
                "mm_processor_kwargs": pretrained.settings.processor_kwargs,
                "mm_device_do_normalize": False,  # it would overrule the processor's settings
                "mm_processor_cache_gb": 0,  # `PromptInputs` keeps what is still needed
            }
        elif is_multimodal(pretrained.config):
            arguments |= {"language_model_only": True}
        if plan.gpus:
            arguments |= {"gpu_memory_utilization": plan.memory_share, "enable_sleep_mode": plan.is_shared}
        else:
            arguments |= {"enforce_eager": True}
            if pretrained.config.model_type.startswith("lfm2"):  # the CPU's kernel misreads the shape that it is given
                arguments |= {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
        if self.replay_routing:
            arguments |= {"enable_return_routed_experts": True}
        if plan.gpus > 1 and expandable_segments_variable(os.environ):
            arguments |= {"disable_custom_all_reduce": True}  # it shares buffers by CUDA IPC, which rejects such memory
        if not room and (backend := self.transfer_backend(plan.gpus > 0, plan.is_shared)):
            arguments |= {"weight_transfer_config": {"backend": backend}}
        overrides = arguments.get("hf_overrides", {}) | self.options.get("hf_overrides", {})
        return arguments | self.options | {"hf_overrides": overrides}

    def build_engine(self, plan: EnginePlan, pretrained: Pretrained, eos_token_ids: Sequence[int]) -> Engine:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # this process is the engine's own already
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_HOST_IP": "127.0.0.1"}
        if not plan.gpus:
            defaults |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        os.environ.update(defaults | dict(os.environ))
        from rlhf.generators.vllm_engine import VLLMEngine

        arguments = self.engine_arguments(plan, pretrained)
        with tempfile.TemporaryDirectory() as folder:
            if pretrained.quantization and plan.is_tied is not None:  # the weights that it is sent are plain
                pretrained.config.save_pretrained(folder)
                arguments = {"hf_config_path": folder} | arguments
            return VLLMEngine(self, arguments, pretrained, eos_token_ids, bool(self._room_in(plan, pretrained)))

    def build_weight_sender(
        self, plan: EnginePlan, policy: WeightProvider, engines: Sequence[Handle], ranks: Ranks, pretrained: Pretrained
    ) -> WeightSender:
        if self._room_in(plan, pretrained):
            return HostMemorySender(partial(adapter_weights, policy), engines, ranks)
        network, names = pretrained.meta_network(copy.deepcopy(pretrained.config)), None
        if is_text_part(network, pretrained.config):  # vLLM runs the whole model's class, whose names differ
            names = FileNames(network, ranks.first(lambda: list(pretrained.weight_files())))
        # A frozen tower is sent each time too, since vLLM starts without it and drops it in its sleep.
        stream: Stream = partial(named_full_weights, policy, plan.dtype, True, names, with_frozen_towers=True)
        if pretrained.config.model_type == "gpt_oss":
            stream = partial(_expert_by_expert, stream)
        if (backend := self.transfer_backend(plan.gpus > 0, plan.is_shared)) is None:
            return HostMemorySender(stream, engines, ranks)
        from rlhf.generators.vllm_transfer import sender

        return sender(backend, stream, engines, plan)


def _expert_by_expert(stream: Stream) -> Iterator[tuple[str, Tensor]]:
    """Splits gpt-oss's stacks of experts. vLLM reads a whole stack from files, but drops it when it reloads."""
    for name, tensor in stream():
        block, is_stack, part = name.partition(".experts.")
        if is_stack:
            yield from ((f"{block}.experts.{number}.{part}", expert) for number, expert in enumerate(tensor))
        else:
            yield name, tensor


class AutoSettings(VLLMSettings, HFGeneratorSettings):
    """The keys of `generator=auto`, which is vLLM on a GPU where it is installed, and `hf` everywhere else."""

    def chosen(self, device: torch.device) -> GeneratorSettings:
        kind = VLLMSettings if device.type == "cuda" and importlib.util.find_spec("vllm") else HFGeneratorSettings
        return kind(**self.model_dump(include=set(kind.model_fields))).chosen(device)
