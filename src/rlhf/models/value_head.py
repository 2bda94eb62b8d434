"""The head of a critic or scorer, which gives one number for each token from the hidden state that predicts it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.errors import UserError
from rlhf.models.weight_files import WeightFiles


class ValueHead(nn.Linear):
    """A linear layer with one output that starts at 0. It computes in fp32, since advantages are small differences."""

    def __init__(self, width: int, device: torch.device, bias: bool = True) -> None:
        super().__init__(width, 1, bias, device=device)

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight.float(), None if self.bias is None else self.bias.float())[:, 0]

    @torch.no_grad()
    def load_pretrained(self, files: WeightFiles, key: str, takes_two_labels: bool = False) -> str | None:
        """Loads a scorer's head if the files have one, and returns its name. Two labels become their log-odds."""
        prefix = next((name for name in ("score", "value_head", "classifier") if f"{name}.weight" in files), None)
        for name, own in self.named_parameters():
            if f"{prefix}.{name}" in files:
                given = files[f"{prefix}.{name}"].float()
                given = given[1:] - given[:1] if takes_two_labels and len(given) == 2 else given
                if given.shape != own.shape:
                    raise UserError(
                        f"{key}.path: its head gives {len(given)} numbers, where one is needed. Give a reward model "
                        "with one label, or a language model."
                    )
                own.copy_(given)
        return prefix
