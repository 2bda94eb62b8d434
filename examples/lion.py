"""Lion (arXiv:2302.06675), which steps by the sign of a momentum.

python -m rlhf.run recipe=quickstart optimizer.kind=examples/lion.py:Lion optimizer.lr=2e-6
"""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = momentum.lerp(weight.grad, 1 - group["betas"][0]).sign()
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                momentum.lerp_(weight.grad, 1 - group["betas"][1])
