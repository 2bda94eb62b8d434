"""Methods that vLLM mixes into each of its workers."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS, SKIP_TENSORS

from rlhf.generators.transfer import unpack_bucket
from rlhf.types import WeightBucket

# vLLM copies attention sinks straight into their parameter. Its reload would have put that on the meta device.
SKIP_TENSORS.add("sinks")
SKIP_LOAD_TENSORS.add("sinks")


class WorkerExtension:
    """The class that vLLM is given as `worker_extension_cls`. `self` is vLLM's worker."""

    is_taking_buckets = False

    def temper_logits(self: Any, temperature: float) -> None:
        """Divides the model's logits by the temperature, so that vLLM's raw log-probs are those of the trainer.

        vLLM reports log-probs either before the temperature or after top-p, and the trainer's lie between the two.
        """
        for module in self.get_model().modules():
            if isinstance(module, LogitsProcessor) and temperature != 1:
                module.register_forward_hook(
                    lambda _, __, logits: None if logits is None else logits.float() / temperature
                )

    def backend_that_masks_images(self: Any) -> str | None:
        """Names an attention backend that is causal inside an image, in a model that shouldn't be.

        vLLM checks this when it chooses a backend for a GPU, but not for a CPU.
        """
        layers = (module for module in self.get_model().modules() if getattr(module, "use_mm_prefix", False))
        return next(
            (each.attn_backend.get_name() for each in layers if not each.attn_backend.supports_mm_prefix()), None
        )

    def take_bucket(self: Any, bucket: WeightBucket) -> None:
        """Loads a bucket of weights. The first bucket of an update starts vLLM's reload."""
        with set_current_vllm_config(self.vllm_config):
            if not self.is_taking_buckets:
                self.is_taking_buckets = True
                initialize_layerwise_reload(self.get_model())
            self.get_model().load_weights(unpack_bucket(bucket))

    def finish_buckets(self: Any) -> None:
        """Ends the reload that `take_bucket` started, if there is one."""
        if not self.is_taking_buckets:
            return
        self.is_taking_buckets = False
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.get_model(), self.model_config)
            for module in self.get_model().modules() if self.device.type == "cpu" else ():
                _repack(module)


def _repack(module: Any) -> None:
    """Packs a tied head's or experts' weights again for the CPU's kernels, which vLLM's reload leaves undone."""
    if isinstance(module, VocabParallelEmbedding):
        module.quant_method.process_weights_after_loading(module)
    elif "w13_weight" in module._parameters:
        module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
