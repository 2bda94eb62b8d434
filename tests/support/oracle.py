"""Plain versions of what rlhf computes: one sequence at a time, with whole logits, and none of rlhf's code."""

import torch


def distributions(network, prompt_ids, token_ids, temperature=1.0):
    logits = network(input_ids=torch.tensor([prompt_ids + token_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(network, prompt_ids, token_ids, temperature=1.0):
    return distributions(network, prompt_ids, token_ids, temperature)[range(len(token_ids)), token_ids]


def advantages(rewards):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    return ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()


def grpo_loss(network, samples, temperature=1.0, reference=None, kl_coef=0.0, clip=0.2):
    """The loss and the mean KL. A sample has prompt_ids, completion_ids, advantage and, off policy, old_logprobs."""
    losses, kls = [], []
    for sample in samples:
        ids = sample["prompt_ids"], sample["completion_ids"], temperature
        current = logprobs(network, *ids)
        ratio = torch.exp(current - sample.get("old_logprobs", current.detach()))
        gain = torch.minimum(ratio * sample["advantage"], ratio.clamp(1 - clip, 1 + clip) * sample["advantage"])
        gap = torch.zeros_like(current) if reference is None else logprobs(reference, *ids).detach() - current
        kls.append(gap.exp() - gap - 1)
        losses.append(kl_coef * kls[-1] - gain)
    return torch.cat(losses).mean(), torch.cat(kls).mean()


def gradient(network):
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in network.parameters()])


def relative_error(found, expected):
    return float(((found - expected).norm() / expected.norm()).detach())
