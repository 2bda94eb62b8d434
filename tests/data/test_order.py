from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.order import RowOrder


@given(rows=st.integers(1, 30), batch_size=st.integers(1, 12), seed=st.integers())
def test_each_epoch_has_every_row_once(rows, batch_size, seed):
    order = RowOrder(rows, batch_size, seed)
    for _ in range(3):
        assert sorted(row for _ in range(order.steps_per_epoch) for row in order.take()) == list(range(rows))


@given(rows=st.integers(1, 30), batch_size=st.integers(1, 12), stop=st.integers(0, 12))
def test_a_restored_order_goes_on_as_the_unbroken_one(rows, batch_size, stop):
    unbroken, resumed = RowOrder(rows, batch_size, 0), RowOrder(rows, batch_size, 0)
    for _ in range(stop):
        unbroken.take()
    resumed.restore(unbroken.state())
    assert [resumed.take() for _ in range(8)] == [unbroken.take() for _ in range(8)]


def test_epochs_and_seeds_shuffle_differently():
    order = RowOrder(50, 50, 0)
    assert len({tuple(order.take()), tuple(order.take()), tuple(RowOrder(50, 50, 1).take())}) == 3
