import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.kernels.recurrence import RecurrencePlan
from rlhf.models.packing import RowBuilder

CPU = torch.device("cpu")


def decaying_sum(inputs, state):
    assert state is None or inputs.shape[1] > 1, "a layer would take this for a decoding step"
    total, results = torch.zeros_like(inputs[:, 0]) if state is None else state["sum", 0], []
    for token in inputs.unbind(1):
        results.append(total := (0.9 * total + token).sin())
    return torch.stack(results, 1), {("sum", 0): total}


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 30), st.sampled_from([1, 1, 2, 5, 40])), min_size=1, max_size=8
    )
)
def test_any_tree_gives_each_sequences_own_result_and_gradient(forks):
    builder, sequences = RowBuilder(), [np.arange(0)]
    for parent, shared, length in forks:
        sequences.append(builder.add(np.zeros(length, int), sequences[parent % len(sequences)][:shared]))
    segments = builder.build(CPU, []).segments
    row = torch.randn(builder.length, 2, dtype=torch.float64, requires_grad=True)
    found, _ = RecurrencePlan(segments.query_lengths, segments.follows, CPU).apply(decaying_sum, row, {})
    found = torch.cat([found[places] for places in sequences[1:]])
    expected = torch.cat([decaying_sum(row[None, places], None)[0][0] for places in sequences[1:]])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.cos().sum(), row) for each in (found, expected)))


def test_a_prompt_is_computed_once_and_its_branches_together():
    shapes = []

    def noting(inputs, state):
        shapes.append(tuple(inputs.shape[:2]))
        return decaying_sum(inputs, state)

    RecurrencePlan([100 + 60, 50, 55, 3], [-1, 99, 99, 99], CPU).apply(noting, torch.zeros(268, 2), {})
    assert shapes == [(1, 100), (3, 60), (1, 3)]
