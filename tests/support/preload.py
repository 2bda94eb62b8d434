"""The slow part of every start, done once in the server that runs are forked from."""

import gc
import importlib
from contextlib import suppress

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from rlhf.config.groups import Groups

for name in [
    *("rlhf.run", "rlhf.config.starting", "rlhf.algorithms.ppo", "rlhf.rewards.function", "rlhf.strategies.fsdp"),
    *("rlhf.algorithms.supervised", "rlhf.algorithms.scorers", "rlhf.algorithms.rounds"),
    *("transformers.models.llama.modeling_llama", "pytest", "peft"),
    *("rlhf.strategies.zero", "deepspeed.runtime.zero.muon.muon_optimizer"),
]:
    with suppress(ImportError):
        importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")
for strategy in [{}, *({"strategy": name} for name in ("single", "ddp", "fsdp", "deepspeed"))]:
    Groups().compose({"reward": "function"} | strategy)
gc.freeze()  # a collection would copy every page of the server
