"""Works out what images change in a packed row: which feature each token takes, its position, and what it sees."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlhf.images.image import Image, by_id, measured, shown_in

Integers = NDArray[np.integer]


class ImageLayout(NamedTuple):
    """The tokens of a row that shows images, as arrays with an entry for each token of the row."""

    input_ids: Integers  # with the model's placeholder for each image's id
    position_ids: Integers  # [3, tokens] if an image has a grid: time, row and column
    images: list[Image]  # those that the row takes features of
    features: Integers  # the token's index among those images' features, or -1 for text
    runs: list[tuple[range, Integers]]  # each run of image tokens: its places, and the keys up to its end


def position_shift(token_ids: Sequence[int], images: Iterable[Image]) -> int:
    """Returns the position of the token that follows these, less its index.

    An image with a grid takes only as many positions as its longer side has tokens, so the shift is never positive.
    """
    grids = (measured(image).grid for image in shown_in(token_ids, images))
    return sum(max(grid) - grid[0] * grid[1] for grid in grids if grid)


def lay_out_images(
    token_ids: Integers, query_lengths: Sequence[int], keys: Sequence[Integers], images: Iterable[Image]
) -> ImageLayout:
    """Lays out the segments of a row. `token_ids` are those of all its keys, which begin with the row's own tokens."""
    known, length = by_id(images), sum(query_lengths)
    input_ids, features = token_ids[:length].copy(), np.full(length, -1)
    starts: dict[int, int] = {}  # of each image's features
    positions, runs, total, has_grids = [], [], 0, False
    for queries, places in zip(query_lengths, keys, strict=True):
        sequence, first = token_ids[places], len(places) - queries
        own_positions = np.tile(np.arange(len(places)), (3, 1))
        of_images = np.flatnonzero(sequence < 0)
        while len(of_images):
            image = known[int(sequence[of_images[0]])]
            tokens = measured(image)
            indices, of_images = of_images[: tokens.count], of_images[tokens.count :]
            if tokens.grid:
                has_grids = True
                _place_on_grid(own_positions, indices, tokens.grid)
            if (is_query := indices >= first).any():
                if image.id not in starts:
                    starts[image.id], total = total, total + tokens.count
                own = indices[is_query]
                input_ids[places[own]], features[places[own]] = tokens.placeholder, starts[image.id]
                features[places[own]] += np.flatnonzero(is_query)
                for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1):
                    runs.append((range(places[run[0]], places[run[-1]] + 1), places[: run[-1] + 1]))
        positions.append(own_positions[:, first:])
    joined = np.concatenate(positions, axis=1)
    return ImageLayout(input_ids, joined if has_grids else joined[0], [known[each] for each in starts], features, runs)


def _place_on_grid(positions: Integers, indices: Integers, grid: tuple[int, int]) -> None:
    """Gives an image's tokens one time and their rows and columns, as Qwen2-VL does (arXiv:2409.12191)."""
    start, (rows, columns) = positions[0, indices[0]], np.divmod(np.arange(len(indices)), grid[1])
    positions[:, indices] = start + np.stack([0 * rows, rows, columns])
    positions[:, indices[-1] + 1 :] += max(grid) - len(indices)
