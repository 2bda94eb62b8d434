"""Lays out one run, or several side by side, as a page that loads nothing and runs nothing."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from rlhf.redaction import presentable
from rlhf.reporting.charts import Curve, chart, line_key
from rlhf.reporting.findings import findings
from rlhf.reporting.markup import Content, Html, colour, swatch, tag
from rlhf.reporting.runs import Run
from rlhf.reporting.samples import Excerpt, Line, excerpts, texts
from rlhf.reporting.sweep_metric import best_job

REPORT = "report.html"
_START = "<!doctype html><!-- A report of rlhf, which may write it anew. -->"
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'\">"
)
_HEADLINES = ("reward", "accuracy", "loss")
_MAIN_CURVES = (
    *_HEADLINES,
    *("kl", "entropy", "response_length", "finished", "constant_groups", "sampler_gap", "grad_norm", "lr", "time/step"),
)


def may_write(path: Path) -> bool:
    """Whether there is nothing there, or an earlier report."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()


def page(runs: Sequence[Run]) -> str:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    sections: dict[str, Iterable[Html]] = {
        "Warnings": _warnings(runs),
        "Settings that differ": _differences(runs),
        "Curves, by step": _curves(runs),
        "Where the time went": _times(runs),
        "Responses": _responses(runs),
        "Settings": _shared_settings(runs),
    }
    body = tag(
        "body",
        tag("h1", title),
        _summary(runs),
        (tag("section", tag("h2", name), parts) for name, each in sections.items() if (parts := list(each))),
        tag("footer.quiet", f"Written on {datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}."),
    )
    style = Html(files("rlhf.reporting").joinpath("style.css").read_text(encoding="utf-8"))
    return _START + tag("html", tag("head", _HEAD, tag("title", title), tag("style", style)), body, lang="en")


def _names(runs: Sequence[Run]) -> list[Html]:
    """A long one wraps between its swept values."""
    parts = [[tag("span.whole", part) for part in re.split("(?<=,)", run.name)] for run in runs]
    return [swatch(colour(number), name) for number, name in enumerate(parts)]


def _table(rows: Iterable[Sequence[Content]], header: Sequence[Content] = ()) -> Html:
    head = tag("thead", tag("tr", (tag("th", cell) for cell in header))) if header else ""
    body = (tag("tr", tag("th", first), (tag("td", cell) for cell in rest)) for first, *rest in rows)
    return tag("div.scrolls", tag("table", head, tag("tbody", body)))


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{seconds / size:.{2 if seconds < 1 else 1}f} {unit}"


def _split(run: Run, metric: str) -> tuple[str, str]:
    """`eval/gsm8k/reward` is `reward` on `eval/gsm8k`."""
    if not metric.startswith("eval/"):
        return "train", metric
    name, _, rest = metric.removeprefix("eval/").partition("/")
    is_set = any(f"{key}.".startswith(f"data.eval.{name}.") for key in run.settings)
    return (f"eval/{name}", rest) if rest and is_set else ("eval", metric.removeprefix("eval/"))


def _figures(run: Run) -> dict[str, str]:
    figures = {"steps": f"{run.step:,}", "time": _duration(sum(_seconds(run).values()))}
    # The loss of a policy gradient says nothing of progress.
    for headline in _HEADLINES[: 2 if "reward" in run.metrics else None]:
        for metric in sorted(run.metrics, key=lambda metric: metric.startswith("eval/")):
            if _split(run, metric)[1] == headline and (change := run.change(metric)):
                numbers = change if run.trains else [_mean_of_rows(run, metric)]
                figures[metric] = " → ".join(f"{number:.3g}" for number in numbers)
    return figures


def _mean_of_rows(run: Run, metric: str) -> float:
    steps, values = run.curve(metric)
    rows = dict(zip(*run.curve("rows"), strict=True))
    weighed = [(rows.get(step, 1), value) for step, value in zip(steps, values, strict=True) if not math.isnan(value)]
    return float(sum(weight * value for weight, value in weighed) / sum(weight for weight, _ in weighed))


def _summary(runs: Sequence[Run]) -> Iterator[Html]:
    shown = [{key: run.settings.get(key) for key in ("algorithm", "model.path", "data.train")} for run in runs]
    shared = [f"{key}={_setting(value)}" for key, value in shown[0].items() if all(s[key] == value for s in shown)]
    if runs[0].settings:
        yield tag("p.quiet", (tag("span.key", each) for each in shared))
    if best := best_job(runs):
        yield tag("p", tag("strong", "Best: "), best)
    figures = list(map(_figures, runs))
    if len(runs) == 1:
        yield tag("dl.tiles", (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures[0].items()))
    else:
        columns = list(dict.fromkeys(name for each in figures for name in each))
        rows = ([name, *(own.get(c, "") for c in columns)] for name, own in zip(_names(runs), figures, strict=True))
        yield _table(rows, ["", *columns])
    if any("→" in figure for each in figures for figure in each.values()):
        yield tag(
            "p.quiet",
            "Arrows go from the first fifth of the steps to the last fifth, or from first to last evaluation.",
        )


def _warnings(runs: Sequence[Run]) -> Iterator[Html]:
    """Runs that share a trouble share its advice."""
    evidence: dict[tuple[str, str], list[Html]] = defaultdict(list)
    for name, run in zip(_names(runs), runs, strict=True):
        for found in findings(run):
            evidence[found.title, found.advice].append(tag("p", name if runs[1:] else "", found.evidence))
    for (title, advice), lines in evidence.items():
        yield tag("div.warning", tag("h3", title), lines, tag("p.advice", advice))


def _curves(runs: Sequence[Run]) -> Iterator[Html]:
    """A run has a colour, and an evaluation set its dashes. A single run's sets get colours too."""
    kinds = {"train": 0}
    charts: dict[str, list[tuple[str, Curve]]] = defaultdict(list)
    for number, run in enumerate(runs):
        for metric in run.metrics:
            kind, name = _split(run, metric)
            dashes = kinds.setdefault(kind, len(kinds))
            curve = Curve(f"{run.name}: {metric}", *run.curve(metric), number if runs[1:] else dashes, dashes)
            charts[name].append((kind, curve))

    def figure(name: str) -> Html:
        drawn = {kind for kind, _ in charts[name]}
        keys = (line_key(kind, at, None if runs[1:] else at) for kind, at in kinds.items() if kind in drawn)
        caption = tag("figcaption", tag("b", name), keys if drawn != {"train"} else "")
        return tag("figure", caption, chart(name, [curve for _, curve in charts[name]]))

    if not charts:
        yield tag("p.quiet", "No step has finished yet.")
        return
    if runs[1:]:
        yield tag("p.legend", _names(runs))
    yield tag("div.charts", (figure(name) for name in _MAIN_CURVES if name in charts))
    if others := sorted(charts.keys() - _MAIN_CURVES):
        yield tag("details", tag("summary", f"Other metrics ({len(others)})"), tag("div.charts", map(figure, others)))


def _seconds(run: Run) -> dict[str, float]:
    parts = {name[5:]: float(run.values(name).sum()) for name in run.metrics if name.startswith("time/")}
    steps, evaluation = parts.pop("step", 0), parts.pop("eval", 0)
    parts |= {"eval": evaluation, "other": steps - sum(parts.values())}
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


def _times(runs: Sequence[Run]) -> Iterator[Html]:
    splits = list(map(_seconds, runs))
    parts = dict.fromkeys(part for split in splits for part in split)
    styles = {part: colour(number, is_muted=True) for number, part in enumerate(parts)}  # the bright ones are runs
    longest = max(sum(split.values()) for split in splits)
    for name, split in zip(_names(runs), splits, strict=True):
        if total := sum(split.values()):
            shares = [(styles[p], s, f"{p} {_duration(s)} ({s / total:.0%})") for p, s in split.items()]
            bar = (tag("i", style=f"{style};width:{s / longest:.2%}", title=text) for style, s, text in shares)
            keys = (swatch(style, text) for style, _, text in shares)
            yield tag("div.split", tag("h3", name) if runs[1:] else "", tag("div.bar", bar), tag("p.quiet", keys))


def _responses(runs: Sequence[Run]) -> Iterator[Html]:
    for name, run in zip(_names(runs), runs, strict=True):
        if shown := list(map(_excerpt, excerpts(run.folder, run.trains))):
            yield from [tag("details", tag("summary", name), shown)] if runs[1:] else shown


def _excerpt(excerpt: Excerpt) -> Html:
    prompts = {texts(line).get("prompt", "") for line in excerpt.lines.values()}
    is_shared = len(prompts) == 1
    cards = (_response(title, line, shows_prompt=not is_shared) for title, line in excerpt.lines.items())
    return tag("article", tag("h3", excerpt.place), map(_prompt, prompts if is_shared else ()), tag("div.pair", cards))


def _prompt(text: str) -> Content:
    return text and tag("div.text prompt", text)


def _response(title: str, line: Line, shows_prompt: bool) -> Html:
    shown = texts(line)
    numbers = [name for name in line if name.split("/")[0] in ("reward", "advantage")]
    facts = {presentable(name): f"{line[name]:.4g}" for name in numbers if isinstance(line[name], int | float)}
    facts |= {name: shown[name] for name in ("answer", "label") if name in shown}
    return tag(
        "div.response",
        tag("h4", title, tag("mark", "cut off") if line.get("finished") is False else ""),
        _prompt(shown.get("prompt", "")) if shows_prompt else "",
        tag("div.text", shown.get("completion") or tag("span.quiet", "(empty)")),
        tag("dl.facts", (tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items())),
    )


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """A run that lacks a key has an empty cell."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return {key: [_setting(run.settings.get(key, "")) for run in runs] for key in keys}


def _differences(runs: Sequence[Run]) -> Iterator[Html]:
    if rows := [[key, *each] for key, each in _settings(runs).items() if len(set(each)) > 1 and key != "output_dir"]:
        yield _table(rows, ["", *_names(runs)])


def _shared_settings(runs: Sequence[Run]) -> Iterator[Html]:
    if rows := [[key, each[0]] for key, each in _settings(runs).items() if len(set(each)) == 1]:
        yield tag("details", tag("summary", f"{len(rows)} in common" if runs[1:] else f"All {len(rows)}"), _table(rows))
