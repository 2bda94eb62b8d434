"""Spots common training problems in a run's metrics, for the report's warnings."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlhf.reporting.runs import Run

_MIN_STEPS_FOR_TREND = 10


@dataclass(frozen=True)
class Finding:
    """A problem, the numbers that show it, and advice on which keys to change."""

    title: str
    evidence: str
    advice: str


def findings(run: Run) -> Iterator[Finding]:
    """Yields the problems that a run has. docs/run-folder.md lists the thresholds."""

    def advice(first: str, **others: str) -> str:
        """Adds to the first sentence each of the others whose keyword is a setting of the run's algorithm."""
        return " ".join([first, *(text for key, text in others.items() if f"algorithm.{key}" in run.settings)])

    def trend(metric: str) -> tuple[float, float] | None:
        return run.start_and_end(metric) if len(run.finite_values(metric)) >= _MIN_STEPS_FOR_TREND else None

    if (share := run.start_and_end("constant_groups")) and share[1] > 0.7:
        yield Finding(
            "Constant groups",
            f"Lately {share[1]:.0%} of groups had equal rewards, and so taught nothing.",
            advice(
                "Raise algorithm.group_size, or give data.train prompts that are neither too easy nor too hard.",
                resample_rounds="algorithm.resample_rounds draws others in their place.",
            ),
        )
    if (share := run.start_and_end("finished")) and share[1] < 0.75:
        yield Finding(
            "Responses cut off",
            f"Lately {1 - share[1]:.0%} of responses reached the limit on their length.",
            "Raise generator.max_new_tokens, or check generator.eos_token_ids.",
        )
    # In supervised training a falling entropy is the aim.
    if "finished" in run.metrics and (entropy := trend("entropy")) and entropy[1] < entropy[0] / 4:
        yield Finding(
            "Entropy collapse",
            f"Entropy fell from {entropy[0]:.3g} to {entropy[1]:.3g}, so responses hardly vary.",
            advice("Lower optimizer.lr.", entropy_coef="Or raise algorithm.entropy_coef or algorithm.clip_high."),
        )
    # The KL starts at 0, so the first steps are no yardstick.
    if (kl := trend("kl")) and kl[1] > min(1.0, max(0.1, 2 * _first_half_mean(run, "kl"))):
        yield Finding(
            "KL rising",
            f"The KL from the reference went from {kl[0]:.3g} to {kl[1]:.3g} a token.",
            "Raise algorithm.kl.coef, or lower optimizer.lr.",
        )
    if (gap := trend("sampler_gap")) and gap[1] > max(0.005, 2 * gap[0]):
        yield Finding(
            "Sampler gap rising",
            f"The gap between the sampler's and the trainer's log-probs rose from {gap[0]:.3g} to {gap[1]:.3g}.",
            "Set algorithm.correction=truncate, lower algorithm.max_staleness, or try strategy.precision=fp32.",
        )
    if skipped := run.finite_values("skipped_updates").sum():
        yield Finding(
            "Updates skipped",
            f"The gradient wasn't finite in {skipped:.0f} of the updates.",
            "Lower optimizer.lr, or try strategy.precision=fp32.",
        )


def _first_half_mean(run: Run, metric: str) -> float:
    values = run.finite_values(metric)
    return float(values[: len(values) // 2].mean())
