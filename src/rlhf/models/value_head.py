"""A number for each token, read off the hidden state that predicts it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.errors import UserError
from rlhf.models.weight_files import WeightFiles


class ValueHead(nn.Linear):
    """It starts at 0, and computes in fp32: advantages are differences of its values."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, 1, device=device)

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight.float(), self.bias.float())[:, 0]

    @torch.no_grad()
    def start_from(self, files: WeightFiles, key: str) -> str | None:
        """Takes a reward model's head if the files have one, and returns its name."""
        prefix = next((name for name in ("score", "value_head") if f"{name}.weight" in files), None)
        if prefix is not None:
            if (weight := files[f"{prefix}.weight"]).shape != self.weight.shape:
                raise UserError(
                    f"{key}.path: its head gives {len(weight)} numbers, where a critic gives one. Give a reward model "
                    "with one label, or a language model."
                )
            self.weight.copy_(weight)
            if f"{prefix}.bias" in files:
                self.bias.copy_(files[f"{prefix}.bias"])
        return prefix
