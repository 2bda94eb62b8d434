"""The slow part of every start, done once in the server that runs are forked from."""

import gc
import importlib
from contextlib import suppress

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from rlhf.config.command_line import plan

for name in [
    *("rlhf.run", "rlhf.config.starting", "rlhf.algorithms.ppo", "rlhf.rewards.function", "rlhf.strategies.fsdp"),
    *("rlhf.algorithms.supervised", "rlhf.algorithms.scorers", "rlhf.algorithms.rounds"),
    *("transformers.models.llama.modeling_llama", "pytest", "peft"),
    *("rlhf.strategies.zero", "deepspeed.runtime.zero.muon.muon_optimizer"),
]:
    with suppress(ImportError):
        importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")
plan([])
gc.freeze()  # a collection would copy every page of the server
