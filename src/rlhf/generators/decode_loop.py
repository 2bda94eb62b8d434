"""The decoding batch of `generator=hf`, which samples its rows token by token while others join and leave."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.generators.cpu_graphs import CpuGraphRunner
from rlhf.generators.cuda_graphs import CudaGraphRunner
from rlhf.generators.decoders import Decoder, Row
from rlhf.generators.sampling import Sampling, sample
from rlhf.kernels.kv_cache import CacheLength
from rlhf.models.routing import Routing

# Reading tokens makes the host wait for the device, so a GPU takes several steps between reads. Rows that end meanwhile
# run on, and what they draw is dropped.
_GPU_STEPS_PER_SYNC = 16
_MIN_ROWS_TO_SHRINK = 32
_GRAPH_ROWS_MULTIPLE = 8
_CPU_SPARE_ROWS = 3  # each costs time, so a CPU pads a batch only to go on using a recording


class Drawn(NamedTuple):
    """Tokens and log-probs as [rows, tokens], and if asked for, their routes as [rows, tokens, layers, top k]."""

    tokens: Tensor
    logprobs: Tensor
    routes: Tensor | None = None


def _graph_runner(device: torch.device) -> CpuGraphRunner[list[Tensor]] | CudaGraphRunner[list[Tensor]]:
    return CpuGraphRunner() if device.type == "cpu" else CudaGraphRunner()


class DecodeBatch:
    """The responses that are decoded together, one a row. Drawing tokens never waits for the device.

    The caller appends what is drawn to the rows. They are the truth, and the device gets their numbers anew whenever
    a row has joined or left. With `routing`, the experts that are chosen in each step are drawn along.
    """

    def __init__(self, decoder: Decoder, device: torch.device, routing: Routing | None = None) -> None:
        self._routing = routing
        self.rows: list[Row] = []
        self._decoder = decoder
        self._device = device
        self._state = torch.empty(6, 0, dtype=torch.int64, device=device)  # a column for each row; see `_load`
        self._has_changed = False
        self._sampling: Sampling | None = None
        self._graph = _graph_runner(device)

    @property
    def steps_per_sync(self) -> int:
        return 1 if self._device.type == "cpu" else _GPU_STEPS_PER_SYNC

    def admit(self, rows: Sequence[Row], sampling: Sampling, on_prompt: Callable[[], object] = lambda: None) -> Drawn:
        """Adds rows, and returns a token and its log-prob for each, as [rows, 1]. A batch has one kind of sampling."""
        if sampling != self._sampling:
            self._sampling = sampling
            self._graph.reset()
        logits = self._decoder.prefill(self.rows, rows, on_prompt)
        seeds, drawn = torch.tensor([(row.seed, len(row.token_ids)) for row in rows], device=self._device).T
        self.rows, self._has_changed = [*self.rows, *rows], True
        tokens, logprobs = sample(logits, seeds, drawn, sampling)
        return Drawn(tokens[:, None], logprobs[:, None])

    def drop_ended(self) -> None:
        """Removes the rows that have a stop reason. The last ones move into the gaps, so only those are copied."""
        is_live = [row.stop_reason is None for row in self.rows]
        if (count := sum(is_live)) < len(self.rows):
            from_the_end = (index for index in range(count, len(is_live)) if is_live[index])
            indices = [index if is_live[index] else next(from_the_end) for index in range(count)]
            self._decoder.keep(self.rows, indices)
            self.rows, self._has_changed = [self.rows[index] for index in indices], True

    def draw(self) -> Drawn:
        """Samples the next few tokens of every row."""
        count = min(self.steps_per_sync, max(row.limit - len(row.token_ids) for row in self.rows))
        if self._has_changed:
            self._load()
        if self._decoder.prepare(self.rows, self._state.shape[1], count, self._has_changed):
            self._graph.reset()
        self._has_changed, written = False, {row.written for row in self.rows}
        drawn = [self._next(CacheLength(self._state[2], max(written) + n, len(written) == 1)) for n in range(count)]
        return Drawn(*(torch.stack(each, 1)[: len(self.rows)] for each in zip(*drawn, strict=True)))

    def _load(self) -> None:
        """Copies the rows' numbers to the device, into the same memory if there are as many columns as before."""
        columns = []
        for row in self.rows:
            start, drawn = row.first_position, len(row.token_ids)
            columns.append((row.token_ids[-1], row.seed, row.written, drawn, start + drawn - 1, start + row.limit - 1))
        state = torch.tensor(columns + [(0,) * 6] * (self._padded_size() - len(columns))).T.contiguous()
        if state.shape == self._state.shape:
            self._state.copy_(state)
        else:
            self._state = state.to(self._device)
            self._graph.reset()

    def _padded_size(self) -> int:
        """Returns the number of rows to compute. A graph's is fixed, and capturing another costs many steps."""
        live, size = len(self.rows), self._state.shape[1]
        if not self._decoder.is_replayable:
            return live
        if isinstance(self._graph, CpuGraphRunner):
            return size if self._graph.is_recorded and 0 <= size - live <= _CPU_SPARE_ROWS else live
        suits = live <= size and (2 * live > size or size < _MIN_ROWS_TO_SHRINK)
        return size if suits else live + -live % _GRAPH_ROWS_MULTIPLE

    def _next(self, written: CacheLength) -> list[Tensor]:
        def step() -> list[Tensor]:
            tokens, seeds, _, drawn, positions, last_positions = self._state
            assert self._sampling is not None
            with ExitStack() as recording:
                passes = recording.enter_context(self._routing.recording()) if self._routing else []
                # A row that has ended may run on beside others, but not past the end of the model's context.
                logits = self._decoder.step(tokens, positions.minimum(last_positions), written)
            return [*sample(logits, seeds, drawn, self._sampling), *(each.chosen for each in passes)]

        results = self._graph(step, self._decoder.overwritten) if self._decoder.is_replayable else step()
        self._state[0] = results[0]
        self._state[2:5] += 1
        return [each.clone() for each in results]
