"""The reward of docs/tutorial.md: 1 for a reply that is the right team's name and nothing else."""


def score(completions: list[str], answer: list[str]) -> list[float]:
    return [float(reply.strip() == team) for reply, team in zip(completions, answer, strict=True)]
