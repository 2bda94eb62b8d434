"""Checks a whole run against the plain oracle."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import oracle

# With its usual eps, Adam turns rounding in a near-zero gradient into a whole step.
ADAM = ["optimizer.lr=0.01", "optimizer.eps=1e-3"]


def _module(model):
    is_folder = not isinstance(model, torch.nn.Module)
    return AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager") if is_folder else model


def _vector(network):
    """In the order of their names, since peft's forward pass reorders the weights of experts that it adapts."""
    return torch.nn.utils.parameters_to_vector(weight for _, weight in sorted(network.named_parameters()))


def replay(run, start, end=None, epochs=1, **loss_options):
    """Trains a plain model on the run's own samples, and checks each step's numbers and the final weights.

    `start` and `end` are the model before and after, as a module or a folder. `end` is by default the run's `model/`.
    """
    network, end = _module(start), _module(end or run.path / "model")
    start = _vector(network).detach()
    adam = torch.optim.AdamW(network.parameters(), lr=0.01, eps=1e-3, weight_decay=0)
    for line in run.steps():
        samples = [sample for sample in run.samples() if sample["step"] == line["step"]]
        for _, members in itertools.groupby(samples, lambda sample: sample["group"]):
            group = list(members)
            expected = oracle.advantages([sample["reward"] for sample in group])
            assert [sample["advantage"] for sample in group] == pytest.approx(expected, abs=1e-9)
        for sample in samples:
            ids = sample["prompt_ids"], sample["completion_ids"]
            sample["old_logprobs"] = oracle.logprobs(network, *ids, loss_options.get("temperature", 1)).detach()
        results = []
        for _ in range(epochs):
            adam.zero_grad()
            loss, kl = oracle.grpo_loss(network, samples, **loss_options)
            loss.backward()
            results.append([loss.item(), kl.item(), torch.nn.utils.clip_grad_norm_(network.parameters(), 1).item()])
            adam.step()
        means = torch.tensor(results).mean(0).tolist()
        assert [line["loss"], line.get("kl", 0), line["grad_norm"]] == pytest.approx(means, rel=1e-4, abs=1e-6)
        assert line["response_tokens"] == sum(len(sample["completion_ids"]) for sample in samples)
        assert line["sampler_gap"] < 1e-4
    moved, expected = (_vector(each) - start for each in (end, network))
    assert oracle.relative_error(moved, expected) < 1e-4
