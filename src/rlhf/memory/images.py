"""Describes a run's images from a sample of its prepared rows, which hold their sizes. No image's file is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import PIL.Image

from rlhf.images.image import Image, by_id, measured
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Workload
from rlhf.types import Example, Group, Prompt, branches_of

_ROWS_SAMPLED = 512


def images_in_groups(groups: Sequence[Group]) -> list[Image]:
    """Returns the different images that these groups show."""
    return list(by_id(image for branch in branches_of(groups) for image in branch.images).values())


def images_of(row: Any) -> list[Image]:
    """Returns the images of one of a workload's rows."""
    if isinstance(row, Example):
        return images_in_groups(row.groups)
    return list((row if isinstance(row, Prompt) else row[0]).images)


def sampled_images(rows: Sequence[Any]) -> list[list[Image]]:
    """Returns the images of each of some rows, which are evenly spread from the longest to the shortest."""
    places = np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_SAMPLED)).round()
    return [images_of(rows[int(place)]) for place in places]


@dataclass(frozen=True)
class ImageLoad:
    """What the estimate needs to know of a run's images. Their memory in a tower follows patches, not tokens."""

    largest: Image  # the one with the most tokens
    patches_per_token: float
    tokens: float  # of all the different images that the run shows
    scale: float = 1.0  # multiplies every image's tokens, to see how smaller ones would do

    @classmethod
    def of(cls, workload: Workload, policy: Pretrained) -> Self | None:
        """Returns None if the model is shown no image of the rows that were sampled."""
        sample = sampled_images(workload.rows) if policy.processor else []
        if not (images := by_id(image for row in sample for image in row).values()):
            return None
        assert policy.processor is not None
        largest, patch = max(images, key=lambda image: measured(image).count), policy.size.patch
        pixels = policy.processor.inputs([PIL.Image.new("RGB", largest.size)]).get("pixel_values")
        ratio = 1 if pixels is None or not patch else pixels.numel() / patch / measured(largest).count
        held_out = sum(len(rows.lengths) for name, rows in workload.sets.items() if name.startswith("eval"))
        tokens = sum(measured(image).count for image in images)
        return cls(largest, ratio, tokens * (len(workload.rows) + held_out) / len(sample))

    def patches(self, image: Image) -> float:
        return measured(image).count * self.scale * self.patches_per_token

    def shrunk_like(self, largest: Image) -> Self:
        """Returns the load if all images shrink like the largest, given as another processor has measured it."""
        return replace(self, scale=measured(largest).count / measured(self.largest).count)
