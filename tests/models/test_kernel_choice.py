import sys
from dataclasses import replace

import pytest
import torch

from rlhf.errors import UserError
from rlhf.kernels.backends import PREFERRED, Kernels
from rlhf.kernels.logprobs import fused_logprobs
from rlhf.models.kernel_choice import Candidates, choose_kernels, kernel_candidates
from rlhf.models.probe import choose_paths
from support import tiny, varlen
from support.comparison import CPU
from support.replay import ADAM, replay

AUTO = dict.fromkeys(PREFERRED, "auto")
PREPARE = "from support.interpreter import prepare_for_liger; prepare_for_liger()"
WINDOWED = "mistral with a window"


def choose(family, dtype=torch.float32, is_explicit=False, **backends):
    network = tiny.network(family, num_hidden_layers=2 if "gemma" in family else 3)
    candidates = {part: Candidates(names, is_explicit) for part, names in backends.items()}
    return choose_kernels(network, choose_paths(network), candidates, CPU, dtype)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr("rlhf.kernels.attention.varlen_attn", varlen.varlen_attn)
    monkeypatch.setitem(sys.modules, "flash_attn", varlen)


def test_auto_takes_what_is_installed_on_a_gpu_and_our_own_layers_on_a_cpu(monkeypatch):
    def backends(device, dtype):
        return [each.backends for each in kernel_candidates(AUTO, torch.device(device), dtype).values()]

    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "liger_kernel" else name)
    assert backends("cuda", torch.bfloat16) == [["triton"], ["flash_attn", "varlen"], [], ["triton"], ["installed"]]
    assert backends("cuda", torch.float32) == [["triton"], [], [], ["triton"], ["installed"]]
    assert backends("cpu", torch.bfloat16) == [["c"], ["c"], ["c", "cpu"], ["c"], []]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.kernels.attention=varlen", "model.kernels.attention=varlen needs a GPU"),
        ("model.kernels.attention=flash_attn", "pip install flash-attn"),
        ("model.kernels.layers=liger", "'.[liger]'"),
        ("model.kernels.layers=triton", "model.kernels.layers"),
    ],
)
def test_a_named_backend_that_cannot_run_is_refused(runner, override, expected, monkeypatch):
    monkeypatch.delitem(sys.modules, "flash_attn")
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert expected in runner.error(override)
    assert "Loaded" not in runner.err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_ignores_the_window_is_passed_over_for_the_next(dtype, monkeypatch, caplog):
    assert choose(WINDOWED, dtype, attention=["flash_attn", "varlen"]).attention == "flash_attn"
    assert not caplog.text
    right = varlen.flash_attn_varlen_func
    monkeypatch.setattr(varlen, "flash_attn_varlen_func", lambda *given, window_size, **rest: right(*given, **rest))
    assert choose(WINDOWED, dtype, attention=["flash_attn", "varlen"]).attention == "varlen"
    assert "Not using model.kernels.attention=flash_attn: log-probs differ" in caplog.text
    with pytest.raises(UserError, match="attention=flash_attn can't be used: log-probs differ"):
        choose(WINDOWED, dtype, is_explicit=True, attention=["flash_attn"])


def test_a_kernel_that_is_wrong_only_in_backward_is_passed_over(monkeypatch, caplog):
    right = varlen.flash_attn_varlen_func
    monkeypatch.setattr(
        varlen, "flash_attn_varlen_func", lambda q, k, *rest, **more: right(q, k.detach(), *rest, **more)
    )
    assert choose("llama", torch.bfloat16, attention=["flash_attn"]) == Kernels()
    assert "gradients differ" in caplog.text


@pytest.mark.parametrize("error", [lambda found: found + 0.5, lambda found: torch.cat([found[:-1], found[-1:] - 1])])
def test_a_head_that_is_a_little_off_is_caught_in_a_model_with_large_logits(error, monkeypatch, caplog):
    def faulty(*given, backend, **rest):
        logprobs, entropy = fused_logprobs(*given, **rest)
        return error(logprobs) if backend == "triton" else logprobs, entropy

    network = tiny.network("llama", vocab_size=5000, pad_token_id=4999, initializer_range=0.05)
    network.model.norm.weight.data *= 100
    before = [weight.clone() for weight in network.parameters()]
    monkeypatch.setattr("rlhf.models.language_model.fused_logprobs", faulty)
    candidates = {"head": Candidates(["triton", "liger"], is_explicit=False)}
    assert choose_kernels(network, choose_paths(network), candidates, CPU, torch.bfloat16).head == "liger"
    assert "head=triton: log-probs differ" in caplog.text
    assert all(map(torch.equal, before, network.parameters()))


def test_a_kernel_that_ignores_a_high_soft_cap_is_passed_over(monkeypatch):
    network, right = tiny.network("gemma2 with soft caps", attn_logit_softcapping=50.0), varlen.flash_attn_varlen_func
    given = (network, choose_paths(network), {"attention": Candidates(["flash_attn"], False)}, CPU, torch.bfloat16)
    assert choose_kernels(*given).attention == "flash_attn"
    monkeypatch.setattr(varlen, "flash_attn_varlen_func", lambda *given, softcap, **rest: right(*given, **rest))
    assert choose_kernels(*given) == Kernels()


def test_a_kernel_that_raises_is_passed_over(caplog):
    assert choose("gemma2 with soft caps", attention=["varlen"]) == Kernels()
    assert "no soft cap" in caplog.text


def test_a_part_that_the_model_lacks_gets_no_kernel(caplog):
    assert choose("bloom, with attention of its own", attention=["varlen"], layers=["liger"]) == Kernels()
    assert "Not using" not in caplog.text
    with pytest.raises(UserError, match="no part that it could run"):
        choose("gpt2", is_explicit=True, layers=["liger"])


@pytest.mark.kernels
def test_a_decoding_kernel_that_ignores_the_window_is_passed_over(monkeypatch, caplog):
    from rlhf.kernels import decoding_triton

    assert choose(WINDOWED, decoding=["triton"]).decoding == "triton"
    right = decoding_triton.attend
    monkeypatch.setattr(decoding_triton, "attend", lambda *given: right(*given[:-1], replace(given[-1], window=None)))
    assert choose(WINDOWED, decoding=["triton"]) == Kernels()
    assert "differs from attention over the whole sequence" in caplog.text


@pytest.mark.kernels
def test_a_whole_run_on_the_interpreted_kernels_equals_the_oracle(runner, model_folder):
    named = ["model.kernels.head=triton", "model.kernels.layers=liger", "model.kernels.decoding=triton"]
    run = runner.launch(*ADAM, *named, "strategy=fsdp", "train.batch_size=1", before=PREPARE)
    assert "Kernels: head=triton attention=c layers=liger decoding=triton." in runner.err
    replay(run, model_folder)
