"""What Liger's kernels need and Triton's interpreter lacks: two of CUDA's functions, and floats as tensors."""

import functools


@functools.cache
def prepare_for_liger():
    import numpy as np
    import triton.language as tl
    from liger_kernel.ops import cross_entropy, rms_norm
    from triton.runtime import interpreter

    def converted(argument, usual=interpreter._implicit_cvt):
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        return usual(argument)

    interpreter._implicit_cvt = converted
    # Kernels write through pointers, unseen by torch. The copies to and from the host would show up as edits.
    interpreter.GridExecutor._init_args_hst = lambda _, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    cross_entropy.tanh = lambda x: 2 * tl.sigmoid(2 * x) - 1
    rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
