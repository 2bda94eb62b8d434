"""Mamba's settings, and the kernels that transformers finds in other packages, for which there are stand-ins here."""

import functools
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from rlhf.kernels.backends import Kernels
from rlhf.models import recurrent_layers
from rlhf.models.kernel_choice import Candidates, choose_kernels
from rlhf.models.packing import pack
from rlhf.models.probe import choose_paths
from rlhf.types import Branch, Group, Request
from support import tiny
from support.comparison import CPU, assert_equals_oracle
from support.generation import generate

FAMILY = "qwen3_5, with a delta rule"


@pytest.fixture
def install(monkeypatch):
    """Has transformers find a kernel, which is the torch function with some of its arguments changed."""

    def install(name, change):
        own = inspect.unwrap(getattr(modeling_qwen3_5, name))
        kernel = functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs | change(kwargs)))
        monkeypatch.setitem(sys.modules, "stand_in", SimpleNamespace(kernel=kernel))
        monkeypatch.setattr(modeling_qwen3_5, name, use_kernel_func_from_hub_with_fallback("kernel", "stand_in")(own))
        recurrent_layers._function_choices.cache_clear()

    yield install
    recurrent_layers._function_choices.cache_clear()


def chosen():
    network = tiny.network(FAMILY)
    network.model.layers[0].linear_attn.A_log.data.fill_(-3)  # so that it remembers
    candidates = {"recurrence": Candidates(["installed"], is_explicit=False)}
    return choose_kernels(network, choose_paths(network), candidates, CPU, torch.float32).recurrence


def test_a_kernel_is_called_only_once_it_is_chosen(install):
    plain, calls = tiny.network(FAMILY), []
    assert chosen() == "torch"
    install("torch_chunk_gated_delta_rule", lambda _: calls.append(1) or {})
    model = tiny.language_model(FAMILY)
    assert (model.paths.packed_attention, calls) == (True, [])
    assert chosen() == "installed"
    assert_equals_oracle(tiny.language_model(FAMILY, Kernels(recurrence="installed")), plain, limits=[70])


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("torch_chunk_gated_delta_rule", lambda _: None, "log-probs differ"),
        ("torch_chunk_gated_delta_rule", torch.Tensor.detach, "gradients differ"),
        ("torch_recurrent_gated_delta_rule", torch.neg, "a decoding step differs"),
    ],
)
def test_a_kernel_that_mishandles_its_first_state_is_refused(install, caplog, name, fault, reason):
    install(
        name, lambda given: {} if given["initial_state"] is None else {"initial_state": fault(given["initial_state"])}
    )
    assert chosen() == "torch"
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "bias"),
    [
        ("nemotron_h", {}, -9),
        ("mamba2, without attention", {"time_step_limit": (0.0, 0.1)}, 1),
        ("granitemoehybrid, with mamba", {"time_step_limit": (0.5, 1.0)}, 0),
    ],
)
def test_decoding_keeps_to_the_limits_of_a_time_step(family, changes, bias):
    model, plain = tiny.language_model(family, **changes), tiny.network(family, **changes)
    for layer in recurrent_layers.recurrent_layers(torch.nn.ModuleList([model, plain])):
        layer.dt_bias.data.fill_(bias)
        layer.D.data.fill_(0.1)  # so that the state counts
    prompt = list(range(20, 29))
    ((completion,),) = generate(model, [Request(prompt, [1])], eos_ids=[])
    ids = torch.tensor(prompt + completion.token_ids.tolist())
    logprobs = plain(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    assert completion.logprobs.tolist() == pytest.approx(logprobs[len(prompt) - 1 :, 0].tolist(), abs=1e-4)


def test_short_responses_are_not_padded_to_whole_chunks():
    family, batch = "granitemoehybrid, with mamba", pack([Group([9] * 7, [Branch([n] * 4) for n in range(8)])], CPU)

    def saved_elements(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda _: None):
            model(batch, 1.0)
        return sum(sizes)

    model = tiny.language_model(family, mamba_chunk_size=256)
    assert saved_elements(model) <= saved_elements(tiny.language_model(family, mamba_chunk_size=8))
    assert_equals_oracle(model, tiny.network(family, mamba_chunk_size=256), limits=[70])
