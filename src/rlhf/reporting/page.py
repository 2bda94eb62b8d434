"""Computes what report.html shows of one run, or of several side by side. page.html.jinja lays it out.

The page is a single file that loads nothing and runs no script, so it can be sent on as it is.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import jinja2

from rlhf.redaction import redact
from rlhf.reporting.charts import Chart, Curve, dash_pattern, draw_chart
from rlhf.reporting.findings import findings
from rlhf.reporting.image_places import texts_with_images
from rlhf.reporting.runs import Run
from rlhf.reporting.samples import Record, excerpts
from rlhf.reporting.sweep_metric import best_job
from rlhf.reporting.thumbnails import Thumbnail, Thumbnails

REPORT = "report.html"

_SIGNATURE = "<!doctype html><!-- A report of rlhf, which may write it anew. -->"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rlhf.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
# Control codes, which a browser hides, and surrogates, which UTF-8 can't hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")
_HUES = (215, 25, 150, 325, 270, 50, 185, 0)
_MAIN_SETTINGS = ("algorithm", "model.path", "data.train")
_MAIN_METRICS = (
    *("reward", "accuracy", "loss", "kl", "entropy", "response_length"),
    *("finished", "constant_groups", "sampler_gap", "grad_norm", "lr", "time/step"),
)


def may_write(path: Path) -> bool:
    """Says whether a report may be written at `path`, where it must replace nothing but an earlier report."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()


def render_page(runs: Sequence[Run]) -> str:
    """Returns the HTML of the report on these runs."""
    summaries = {run: _summary(run) for run in runs}
    settings = _settings_table(runs)
    shared = {key: values[0] for key, values in settings.items() if len(set(values)) == 1}
    figures, thumbnails = _figures(runs), Thumbnails()
    html = _TEMPLATES.get_template("page.html.jinja").render(
        runs=runs,
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        main_settings=_main_settings(runs),
        best=best_job(runs),
        summaries=summaries,
        summary_columns=list(dict.fromkeys(name for summary in summaries.values() for name in summary)),
        has_arrows=any("→" in value for summary in summaries.values() for value in summary.values()),
        warnings=_warnings(runs),
        differing_settings={key: each for key, each in settings.items() if key not in shared and key != "output_dir"},
        main_figures=[figures[name] for name in _MAIN_METRICS if name in figures],
        other_figures=[figures[name] for name in sorted(figures.keys() - _MAIN_METRICS)],
        time_bars=_time_bars(runs),
        responses={run: found for run in runs if (found := _responses(run, thumbnails))},
        image_urls=thumbnails.urls,
        shared_settings=shared,
        written_on=f"{datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}",
        colour=_colour,
        name_parts=re.compile("(?<=,)").split,
    )
    return _SIGNATURE + _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), html)


def _colour(number: int, is_muted: bool = False) -> str:
    """Returns the CSS of the n-th colour. Past the chosen hues, the golden angle keeps neighbours apart."""
    hue = _HUES[number] if number < len(_HUES) else number * 137 % 360
    return f"color:hsl({hue} 32% 62%)" if is_muted else f"color:hsl({hue} 70% var(--tone))"


def _split_metric(run: Run, metric: str) -> tuple[str, str]:
    """Returns a metric's data split and its plain name: `eval/gsm8k/reward` is `reward` on `eval/gsm8k`."""
    if not metric.startswith("eval/"):
        return "train", metric
    name, _, rest = metric.removeprefix("eval/").partition("/")
    is_eval_set = any(f"{key}.".startswith(f"data.eval.{name}.") for key in run.settings)
    return (f"eval/{name}", rest) if rest and is_eval_set else ("eval", metric.removeprefix("eval/"))


def _summary(run: Run) -> dict[str, str]:
    """Returns the headline numbers: the steps, the time, and how the reward, accuracy or loss changed."""
    summary = {"steps": f"{run.step:,}", "time": _format_duration(sum(_seconds_by_phase(run).values()))}
    # The loss of a policy gradient says nothing of progress.
    headlines = ("reward", "accuracy") if "reward" in run.metrics else ("reward", "accuracy", "loss")
    for headline in headlines:
        for metric in sorted(run.metrics, key=lambda metric: metric.startswith("eval/")):
            if _split_metric(run, metric)[1] == headline and (change := run.start_and_end(metric)):
                numbers = change if run.is_training else [_mean_over_rows(run, metric)]
                summary[metric] = " → ".join(f"{number:.3g}" for number in numbers)
    return summary


def _mean_over_rows(run: Run, metric: str) -> float:
    """Averages a metric of `generate` or `score`, with each step weighted by its number of rows."""
    steps, values = run.curve(metric)
    rows = dict(zip(*run.curve("rows"), strict=True))
    weighted = [(rows.get(step, 1), value) for step, value in zip(steps, values, strict=True) if not math.isnan(value)]
    return float(sum(weight * value for weight, value in weighted) / sum(weight for weight, _ in weighted))


def _warnings(runs: Sequence[Run]) -> dict[tuple[str, str], list[tuple[Run, str]]]:
    """Maps each problem and its advice to the runs that have it, each with its evidence."""
    warnings = defaultdict(list)
    for run in runs:
        for finding in findings(run):
            warnings[finding.title, finding.advice].append((run, finding.evidence))
    return warnings


class _Figure(NamedTuple):
    """The chart of one metric, over all runs and data splits."""

    name: str
    legend: list[tuple[str, str, str]]  # each split's name, dash pattern and colour
    chart: Chart | None


def _figures(runs: Sequence[Run]) -> dict[str, _Figure]:
    """Draws every metric. Colours tell runs apart and dashes tell splits apart; a lone run's splits get both."""
    is_comparison = len(runs) > 1
    split_numbers = {"train": 0}
    curves: dict[str, list[Curve]] = defaultdict(list)
    splits: dict[str, set[str]] = defaultdict(set)
    for run_number, run in enumerate(runs):
        for metric in run.metrics:
            split, name = _split_metric(run, metric)
            split_number = split_numbers.setdefault(split, len(split_numbers))
            style = _colour(run_number if is_comparison else split_number)
            curves[name].append(Curve(f"{run.name}: {metric}", *run.curve(metric), style, split_number))
            splits[name].add(split)

    def legend(name: str) -> list[tuple[str, str, str]]:
        return [
            (split, dash_pattern(number), "" if is_comparison else _colour(number))
            for split, number in split_numbers.items()
            if split in splits[name] and splits[name] != {"train"}
        ]

    return {name: _Figure(name, legend(name), draw_chart(curves[name])) for name in curves}


class _Segment(NamedTuple):
    """One phase's part of the bar that shows where a run's time went."""

    label: str
    style: str
    width: str


def _time_bars(runs: Sequence[Run]) -> dict[Run, list[_Segment]]:
    """Splits each run's time by phase. The longest run's bar has the full width."""
    times = {run: _seconds_by_phase(run) for run in runs}
    phases = list(dict.fromkeys(phase for by_phase in times.values() for phase in by_phase))
    longest = max(sum(by_phase.values()) for by_phase in times.values())
    bars = defaultdict(list)
    for run, by_phase in times.items():
        for phase, seconds in by_phase.items():
            label = f"{phase} {_format_duration(seconds)} ({seconds / sum(by_phase.values()):.0%})"
            style = _colour(phases.index(phase), is_muted=True)  # bright colours stand for runs
            bars[run].append(_Segment(label, style, f"{seconds / longest:.2%}"))
    return bars


def _seconds_by_phase(run: Run) -> dict[str, float]:
    """Sums the `time/` metrics. `other` is the part of the steps' time that no phase accounts for."""
    timed = [name for name in run.metrics if name.startswith("time/")]
    phases = {name.removeprefix("time/"): float(run.finite_values(name).sum()) for name in timed}
    steps, evaluation = phases.pop("step", 0), phases.pop("eval", 0)
    phases |= {"eval": evaluation, "other": steps - sum(phases.values())}
    return {name: seconds for name, seconds in phases.items() if seconds > 0}


def _format_duration(seconds: float) -> str:
    if seconds >= 90 * 60:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 90:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"


class _Card(NamedTuple):
    """One response as the page shows it."""

    title: str
    prompt: tuple[str | Thumbnail, ...]
    completion: tuple[str | Thumbnail, ...]
    is_cut_off: bool
    facts: dict[str, str]  # its rewards, advantage, extracted answer and label


def _responses(run: Run, thumbnails: Thumbnails) -> list[tuple[str, list[_Card]]]:
    """Returns a few responses from the start and the end of a run, each set with the place that it comes from."""
    return [
        (excerpt.place, [_card(title, record, thumbnails) for title, record in excerpt.records.items()])
        for excerpt in excerpts(run.folder, run.is_training)
    ]


def _card(title: str, record: Record, thumbnails: Thumbnails) -> _Card:
    texts = texts_with_images(record)
    prompt, completion = (
        tuple(piece if isinstance(piece, str) else thumbnails.of(piece) for piece in texts.get(name, ()))
        for name in ("prompt", "completion")
    )
    scores = [name for name in record if name.split("/")[0] in ("reward", "advantage")]
    facts = {redact(name): f"{record[name]:.4g}" for name in scores if isinstance(record[name], int | float)}
    facts |= {name: "".join(map(str, texts[name])) for name in ("answer", "label") if name in texts}
    return _Card(title, prompt, completion, record.get("finished") is False, facts)


def _main_settings(runs: Sequence[Run]) -> list[str]:
    """Returns the algorithm, model and data as `key=value`, as far as all runs share them."""
    first = runs[0].settings
    shared = [key for key in _MAIN_SETTINGS if all(run.settings.get(key) == first.get(key) for run in runs)]
    return [f"{key}={_format_setting(first.get(key))}" for key in shared]


def _settings_table(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Maps each key to its value in each run, which is empty where a run lacks the key."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return {key: [_format_setting(run.settings.get(key, "")) for run in runs] for key in keys}


def _format_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
