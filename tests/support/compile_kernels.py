"""Compiles every configuration of our Triton kernels for one architecture. It needs no GPU, and no interpreter on."""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rlhf.kernels import decoding_triton, logprobs_triton

NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}


def shared_memory(kernel, types, constants, architecture):
    """`types` names the arguments that aren't pointers to fp32. Pointers and strides are aligned, as at a launch."""
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = [n for n, (name, kind) in enumerate(signature.items()) if kind[0] == "*" or name.endswith("stride")]
    source = ASTSource(kernel, signature, constants, {(n,): [["tt.divisibility", 16]] for n in aligned})
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


def head(architecture):
    kernels = (logprobs_triton.add_to_totals, logprobs_triton.write_gradient)
    for (name, tile), kernel, is_bare in itertools.product(logprobs_triton.TILES.items(), kernels, (True, False)):
        types = dict.fromkeys(["hidden", "weight", "gradient"], "*fp32" if name == "fp32" else "*bf16")
        types |= dict.fromkeys(["hidden_stride", "tokens", "columns", "first"], "i32")
        types |= {"targets": "*i64", "scale": "fp32", "cap": "fp32"}
        absent = {"bias", "cap", "entropy_grads"} & set(kernel.arg_names) if is_bare else ()
        constants = tile._asdict() | dict.fromkeys(absent) | {"WIDTH": 3584 if is_bare else 208}
        yield f"{name} {kernel.__name__} {is_bare}", shared_memory(kernel, types, constants, architecture)


def decoding(architecture):
    kernel = decoding_triton.append_and_attend
    for dtype, (group, width, is_bare) in itertools.product(NAMES, [(7, 64, True), (4, 128, True), (2, 256, False)]):
        types = dict.fromkeys([*kernel.arg_names[:7], "result"], f"*{NAMES[dtype]}")
        types |= dict.fromkeys(["prompts", "prompt_lengths", "written"], "*i64")
        types |= dict.fromkeys(["longest", "capacity", "window"], "i32") | {
            "scale": "fp32",
            "cap": "fp32",
            "sinks": "*fp32",
        }
        constants = decoding_triton.shapes(group, width, width, dtype) | dict.fromkeys(
            ["window", "cap", "sinks"] * is_bare
        )
        yield f"decoding {NAMES[dtype]} {width}", shared_memory(kernel, types, constants, architecture)


if __name__ == "__main__":
    print(json.dumps(dict(itertools.chain(head(int(sys.argv[1])), decoding(int(sys.argv[1]))))))
