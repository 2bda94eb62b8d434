"""Steps on the meta device, which stands in for a GPU: it isn't the default device, and its values can't be read."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlhf.kernels.backends import Kernels
from rlhf.models.packing import pack
from rlhf.objectives.kl import KLTerm, k3
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.types import Request, branches_of
from support import tiny
from support.comparison import some_groups
from support.generation import started_batch

pytestmark = pytest.mark.kernels

META = torch.device("meta")
FAMILIES = [family for family in tiny.PACKED if "moe" not in family]  # routing reads values


class OneDevice(TorchDispatchMode):
    """Stricter than meta's own operations, many of which take a host tensor without complaint."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, func
        return func(*args, **(kwargs or {}))


def test_the_watcher_notices_a_host_tensor():
    with OneDevice(), pytest.raises(AssertionError):
        torch.zeros(3, device=META)[torch.arange(2)]


@pytest.mark.parametrize(
    ("family", "attention"), [*((family, "torch") for family in FAMILIES), ("mistral with a window", "varlen")]
)
def test_an_update_makes_every_tensor_on_the_models_device(family, attention):
    model, groups = tiny.language_model(family, Kernels(attention=attention)).to(META), some_groups()
    for branch in branches_of(groups):
        names = ["advantages", "sampler_logprobs", "old_logprobs", "reference_logprobs"]
        branch.per_token = dict.fromkeys(names, torch.ones(len(branch.token_ids)))
    with OneDevice():
        sums = PolicyGradient(0.7, on_policy=False, kl=KLTerm(k3, lambda: 0.1))(model, pack(groups, META))
        sums["loss"].value.backward()
    assert {total.value.device for total in sums.values()} == {w.grad.device for w in model.parameters()} == {META}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_drawing_tokens_reads_no_value_and_stays_on_the_device(family):
    model, requests = tiny.language_model(family).to(META), [Request([5] * 20, [1, 2]), Request([6], [3])]
    with OneDevice():
        tokens, logprobs, _ = started_batch(model, requests, 9, top_p=0.9, top_k=5).draw()
    assert (tokens.shape, tokens.device, logprobs.device) == ((3, 8), META, META)
