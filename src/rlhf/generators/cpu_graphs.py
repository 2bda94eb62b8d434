"""Replays a decoding step on a CPU as a flat list of calls, as a CUDA graph does on a GPU.

In a small model, the Python between the kernels takes a quarter of a step with few rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf.kernels.c_compiler import reporting_launches
from rlhf.types import T

_RECORDED_STEP = 5  # recording takes time, which a batch that keeps changing would never earn back
_MOST_BYTES = 1 << 27  # of a step's tensors; with more, keeping and copying them would cost more than Python does
_aten = torch.ops.aten
_WITHOUT_EFFECT = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided, _aten._unsafe_view}
# After these, a step's control flow or its shapes may depend on the numbers in its tensors.
_UNSAFE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_READING = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}  # they bypass torch's dispatcher


class CpuGraphRunner(Generic[T]):
    """Records a step that keeps being called, and replays the same operations from then on.

    The step must read everything that changes from tensors that stay in place. One that looks at their numbers, as a
    loop over experts does, is never replayed.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets the recording, because the step will use other tensors."""
        self._steps = 0
        self._recorded: tuple[_Recorder, T] | None = None

    @property
    def is_recorded(self) -> bool:
        return self._recorded is not None

    def __call__(self, step: Callable[[], T], overwritten: Sequence[Tensor] = ()) -> T:
        """Runs the step once, and returns its result, which the next call overwrites."""
        if self._recorded is not None:
            recorder, result = self._recorded
            with torch.autocast("cpu", enabled=False):  # its casts are among the calls
                for call in recorder.calls:
                    call()
            return result
        self._steps += 1
        if self._steps != _RECORDED_STEP:
            return step()
        with _Recorder() as recorder, _ReadWatcher(recorder), reporting_launches(recorder.add_launch):
            result = step()
        self._recorded = (recorder, result) if recorder.is_replayable else None
        return result


class _Recorder(TorchDispatchMode):
    """Notes each operation as a call that writes to the tensor which it first returned. Views then need no call."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self.is_replayable = True
        self._bytes = 0
        self._kept: list[object] = []  # the tensors that compiled kernels know only by their addresses

    def add_launch(self, launch: Callable[[], object], arguments: object) -> None:
        if self.is_replayable:
            self.calls.append(launch)
            self._kept.append(arguments)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(operator, *args, **(kwargs or {}))
        result = call()
        if isinstance(result, Tensor) and not operator.is_view:
            self._bytes += result.nbytes
        is_unsafe = not _UNSAFE_TAGS.isdisjoint(operator.tags) and not _is_indexed_by_integers(operator, args)
        if is_unsafe or self._bytes > _MOST_BYTES or not self.is_replayable:
            self.is_replayable = False
        elif operator is _aten.lift_fresh.default:  # a constant, which the step may go on to change
            self.calls.append(partial(result.copy_, result.clone()))
        elif not operator.is_view and operator.overloadpacket not in _WITHOUT_EFFECT:
            self.calls.append(partial(_run_into, result, call))
        return result


def _is_indexed_by_integers(operator: Any, args: Any) -> bool:
    """Tells whether this is indexing without a mask, whose result has the same shape whatever the indices are."""
    return operator is _aten.index.Tensor and all(each is None or each.dtype == torch.int64 for each in args[1])


def _run_into(first: Any, call: Callable[[], Any]) -> None:
    """Repeats an operation, and copies its results into those of the first time, unless it works in place."""
    result = call()
    for old, new in zip(first, result, strict=True) if isinstance(result, tuple | list) else [(first, result)]:
        if old is not new:
            old.copy_(new)


class _ReadWatcher(TorchFunctionMode):
    """Tells the recorder when a tensor's numbers are read out into Python."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READING:
            self._recorder.is_replayable = False
        return function(*args, **(kwargs or {}))
