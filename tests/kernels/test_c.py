"""The C kernels against plain formulas in fp64. The head's and decoding's own files test theirs too."""

import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.kernels import c_compiler, layers_c
from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import Kernels
from rlhf.kernels.logprobs import fused_logprobs
from rlhf.models.packing import pack
from rlhf.models.probe import choose_recomputation
from rlhf.types import Branch, Group
from support import tiny
from support.comparison import CPU, assert_equals_oracle
from support.oracle import relative_error
from support.replay import ADAM, replay

KERNELS = Kernels("c", "c", "c", "c")
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 8e-3}
either_type = pytest.mark.parametrize("dtype", c_compiler.DTYPES)


@pytest.fixture(autouse=True, scope="module")
def _on_three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def use_compiler(monkeypatch, tmp_path):
    def forget():
        c_compiler.kernel.cache_clear()
        c_compiler._library.cache_clear()

    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "the cache"))
    yield lambda command: (monkeypatch.setenv("CC", command), forget())
    forget()


def assert_same_with_gradients(kernel, plain, inputs, dtype):
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = kernel(*(each.requires_grad_() for each in inputs)), plain(*exact)
    upstream = torch.randn(*found.shape, 2).to(dtype)[..., 0]
    gradients = torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, exact, upstream.double())
    assert found.dtype == dtype
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours - theirs).norm() <= TOLERANCE[dtype] * max(theirs.norm(), upstream.norm())


def assert_attention_is_plain(shapes, sizes, window, softcap, has_sinks, dtype):
    torch.manual_seed(0)
    group, width, value_width = sizes
    batch = pack([Group([1] * prompt, [Branch([2] * n) for n in lengths]) for prompt, lengths in shapes], CPU)
    segments, tokens = batch.segments, len(batch.input_ids)
    is_seen, row = torch.zeros(tokens, tokens, dtype=torch.bool), 0
    for queries, keys in zip(segments.query_lengths, segments.key_indices.split(segments.key_lengths), strict=True):
        for end in range(len(keys) - queries + 1, len(keys) + 1):
            is_seen[row, keys[:end][-(window or end) :]] = True
            row += 1

    def plain(query, key, value, sinks=None):
        key, value = (states.repeat_interleave(group, dim=1) for states in (key, value))
        scores = torch.einsum("qhw,khw->hqk", query, key) * 0.2
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~is_seen, -torch.inf)
        if has_sinks:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, tokens, 1)], dim=-1)
        return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., :tokens], value)

    def kernel(query, key, value, sinks=None):
        return batch.attend(query, key, value, AttentionOptions(0.2, window, softcap, "c", sinks))

    inputs = [torch.randn(tokens, *shape).to(dtype) for shape in [(2 * group, width), (2, width), (2, value_width)]]
    assert_same_with_gradients(kernel, plain, inputs + [3 * torch.randn(2 * group)] * has_sinks, dtype)


@either_type
@settings(max_examples=40)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from([1, 7, 64, 70]), st.lists(st.sampled_from([1, 2, 65, 131]), min_size=1, max_size=2)),
        min_size=1,
        max_size=2,
    ),
    sizes=st.sampled_from([(1, 8, 8), (3, 64, 64), (7, 72, 20)]),
    window=st.sampled_from([None, 1, 5, 66]),
    softcap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
)
def test_attention_equals_a_masked_softmax(dtype, **drawn):
    assert_attention_is_plain(**drawn, dtype=dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("narrower", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors_give_the_same_and_have_their_own_place_in_the_cache(use_compiler, narrower, tmp_path):
    for command in ("cc", "cc", f"cc {narrower} -DOTHER"):
        use_compiler(command)
        assert_attention_is_plain([(70, [65, 3])], (7, 72, 20), 66, 1.5, True, torch.float32)
    assert len(list((tmp_path / "the cache/kernels").iterdir())) == 2


@either_type
@pytest.mark.parametrize("shape", [(0, 8), (5,), (2, 3, 37), (1, 333, 200)])
def test_norm_and_swiglu_take_any_shape_and_strides(dtype, shape):
    torch.manual_seed(0)

    def norm(states, weight):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            return layers_c.rms_norm(states, weight, 0.01, offset=1.0)

    inputs = [torch.randn(*shape, 2)[..., 0], torch.randn(shape[-1])]
    assert_same_with_gradients(norm, lambda x, w: F.rms_norm(x, shape[-1:], 1 + w, 0.01), inputs, torch.float32)
    wide = (4 * torch.randn(*shape[:-1], 2 * shape[-1])).to(dtype)
    for halves in (wide.chunk(2, -1), (wide[..., ::2], wide[..., 1::2])):
        assert_same_with_gradients(layers_c.swiglu, lambda gate, up: F.silu(gate) * up, halves, dtype)


@either_type
@pytest.mark.parametrize(("width", "rotated"), [(64, 64), (40, 10)])
def test_rope_rotates_the_start_of_each_head(dtype, width, rotated):
    torch.manual_seed(0)
    cos, sin = torch.randn(2, 1, 200, rotated)

    def plain(*inputs):
        first, second, rest = torch.cat(inputs, dim=1).tensor_split([rotated // 2, rotated], dim=-1)
        return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)

    inputs = [torch.randn(1, 200, 5, width).to(dtype).transpose(1, 2), torch.randn(1, 2, width, 200).to(dtype).mT]
    assert_same_with_gradients(lambda *x: torch.cat(layers_c.rotary(*x, cos, sin), dim=1), plain, inputs, dtype)


def test_exp_is_right_to_fp32s_precision_over_its_whole_range():
    gate = torch.cat([torch.linspace(-85, 200, 100_001), torch.tensor([-1e30, -200, 1e30])])
    found = layers_c.swiglu(gate, torch.ones_like(gate))
    torch.testing.assert_close(found, F.silu(gate.double()).float(), rtol=4e-7, atol=0)


@either_type
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_what_is_not_finite_never_becomes_a_number(dtype, bad):
    fine = torch.randn(40, 2, 8).to(dtype)
    spoilt = fine.clone()
    spoilt[3, :, 5] = bad
    attend, options = pack([Group([1] * 40, [Branch([1])])], CPU).attend, AttentionOptions(1.0, backend="c")
    for result in [
        attend(spoilt, fine.abs(), fine, options),
        attend(fine.abs(), spoilt, fine, options),
        attend(fine, fine, spoilt, options),
        layers_c.swiglu(spoilt, fine),
        layers_c.rms_norm(spoilt, torch.ones(8), 1e-6, 0),
        fused_logprobs(fine[:, 0].abs(), spoilt[:, 0], None, torch.zeros(40, dtype=torch.long), backend="c")[0],
    ]:
        assert not result[3].isfinite().all()


@either_type
def test_the_head_takes_wide_slices(dtype):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(70, 16), torch.randn(3001, 16, requires_grad=True), torch.randint(3001, (70,))
    results = []
    for backend in ("c", "torch"):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            found = torch.stack(fused_logprobs(hidden, weight, None, targets, slice_elements=77_000, backend=backend))
        results.append((found, *torch.autograd.grad(found.sin().sum(), weight)))
    assert max(map(relative_error, *results)) < 3 * TOLERANCE[dtype]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_gradients_equal_the_oracle(family):
    assert_equals_oracle(tiny.language_model(family, KERNELS), tiny.network(family), limits=[70])


@pytest.mark.parametrize("recomputation", [True, "selective"])
def test_recomputed_layers_equal_the_oracle(recomputation):
    choose_recomputation(model := tiny.language_model("qwen3", KERNELS), recomputation)
    assert model.recomputation == recomputation
    assert_equals_oracle(model, tiny.network("qwen3"), limits=[70])


@pytest.mark.parametrize(("command", "warning"), [("no-such-compiler", None), ("cc -no-such-option", "cc failed: ")])
def test_without_a_working_compiler_a_run_uses_torch(runner, model_folder, use_compiler, command, warning):
    use_compiler(command)
    replay(runner.train(*ADAM), model_folder)
    assert "head=torch attention=torch layers=cpu decoding=torch" in runner.err
    assert warning in runner.err if warning else "Not using" not in runner.err
    assert (warning or "needs a C compiler") in runner.error(*ADAM, "model.kernels.attention=c", "train.steps=9")


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_in_the_cache_is_compiled_again(use_compiler, kept):
    whole = c_compiler._compiled(arguments := [str(Path(c_compiler.__file__).with_name("c") / "layers.c"), "-DBF16=0"])
    assert c_compiler._compiled(arguments) == whole
    content = whole.read_bytes()
    whole.write_bytes(content[: int(kept * len(content))])
    use_compiler(" ")
    assert layers_c.swiglu(torch.tensor([99.0]), torch.tensor([2.0])).item() == 198


@pytest.mark.parametrize(
    ("command", "folder"), [("no-such-compiler", "cache"), ('cc "', "cache"), ("cc", "file/cache")]
)
def test_a_node_that_cannot_compile_is_told_what_to_do(use_compiler, monkeypatch, tmp_path, command, folder):
    use_compiler(command)
    (tmp_path / "file").touch()
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / folder))
    with pytest.raises(c_compiler.CompilerError, match=r"CC and a writable folder in RLHF_CACHE_DIR"):
        layers_c.swiglu(torch.ones(1), torch.ones(1))
