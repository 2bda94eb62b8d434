"""A callback of your own: it ends the run once a number of tokens has been sampled, also over several resumes.

python -m rlhf.run recipe=quickstart 'callbacks=[examples/token_budget.py:TokenBudget]'
"""


class TokenBudget:
    left = 2000

    def on_step(self, step: int, metrics: dict[str, float]) -> bool:
        self.left -= metrics["response_tokens"]
        return self.left <= 0

    def state_dict(self) -> dict[str, int]:
        return {"left": self.left}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.left = state["left"]
