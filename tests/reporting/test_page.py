import io
import re
from pathlib import Path

import pytest

from rlhf.report import report
from support.reports import HOSTILE, Page, hostile_run, sample, write_run
from support.runs import write_jsonl


@pytest.fixture
def page(tmp_path):
    return lambda *contents, **settings: Page(report([write_run(tmp_path / "run", *contents, **settings)]))


def paths(page, kind):
    return [attributes["d"] for _, attributes in page.elements if attributes.get("class") == kind]


def points(path):
    return [tuple(map(float, pair)) for pair in re.findall(r"([\d.]+),([\d.]+)", path)]


def test_the_summary_compares_the_first_fifth_with_the_last(page):
    assert "steps|10|time|20.0 s|reward|0.5 → 8.5" in page({"reward": range(10), "time/step": [2] * 10})[""]


def test_a_curve_is_drawn_to_scale_and_breaks_where_a_value_is_missing(page):
    (line,) = paths(page({"loss": [0, 4, None, 2, 1]}), "line")
    (x1, y0), (x2, y4), (x4, y2), (x5, y1) = points(line)
    assert line.count("M") == 2
    assert y4 < y0
    assert (y2, y1) == pytest.approx((y0 + (y4 - y0) / 2, y0 + (y4 - y0) / 4), abs=0.1)
    assert (x4, x5) == pytest.approx((x1 + 3 * (x2 - x1), x1 + 4 * (x2 - x1)), abs=0.3)


@pytest.mark.parametrize(
    "values", [[0, 0], [3], [-2, -2], [1e-320, 2e-320], [-1e308, 1e308], [1, 1 + 1e-15], [1, None]]
)
def test_any_values_stay_within_the_chart(page, values):
    (line,) = paths(page({"loss": values}), "line")
    assert len(points(line)) == len([value for value in values if value is not None])
    assert all(0 <= x <= 340 and 0 <= y <= 180 for x, y in points(line))


def test_a_long_curve_is_thinned_and_keeps_its_spike(page):
    shown = page({"loss": [100 if step == 12345 else 0 for step in range(20000)]})
    (line,), (band,), (grid,) = (paths(shown, kind) for kind in ("line", "band", "grid"))
    assert len(points(line)) == 200
    assert min(y for _, y in points(band)) == min(map(float, re.findall(r" ([\d.]+)H", grid)))


def test_the_time_is_split_into_parts_that_add_up(page):
    shown = page({"time/step": [10, 10], "time/generate": [7, 5], "time/update": [2, 4], "time/eval": [None, 5]})
    expected = "generate 12.0 s (48%)|update 6.0 s (24%)|eval 5.0 s (20%)|other 2.0 s (8%)"
    assert shown["Where the time went"] == expected


def test_the_best_and_worst_are_of_the_first_and_last_groups_whose_rewards_differ(page):
    samples = [sample(1, 0, "equal", 1), sample(1, 0, "equal", 1), sample(1, 1, "middling", 0.5)]
    samples += [sample(1, 1, "It is", 0, answer=None, finished=False), sample(1, 1, "It is 7", 1, answer="7", label=7)]
    samples += [sample(step, 0, f"{step} gets {reward}", reward) for step in (2, 3) for reward in (2, 3)]
    samples += [sample(4, 0, "equal", 1)] * 2
    assert page({"reward": [1] * 4}, samples)["Responses"].startswith(
        "Step 1|Question 1|Best|It is 7|reward|1|answer|7|label|7|Worst|cut off|It is|reward|0|answer|(none found)|"
        "Step 3|Question 0|Best|3 gets 3|reward|3|Worst|3 gets 2|reward|2"
    )


def test_an_episode_shows_its_turns_and_a_long_response_its_ends(page):
    turns = [{"role": "assistant", "content": "Add."}, {"role": "tool", "content": "12"}]
    shown = page({"reward": [1]}, [sample(1, 0, "", 1, turns=turns), sample(1, 0, "<" + "x" * 9998 + ">", 0)])
    assert "assistant: Add.\n\ntool: 12" in shown["Responses"]
    assert re.search(r"\|<x{2999}\n\[4000 characters left out\]\nx{2999}>\|", shown["Responses"])


def test_only_the_ends_of_the_samples_are_read(tmp_path, monkeypatch):
    samples = [sample(step, 0, "x" * 1000, reward) for step in range(1, 5001) for reward in (0, 1)]
    folder, sizes, real = write_run(tmp_path / "run", {"reward": [1]}, samples), [], Path.open
    with (folder / "samples.jsonl").open("a") as file:
        file.write('{"step": 5001, "half writ')

    class Counted(io.FileIO):
        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    def opened(path, *arguments, **options):
        return io.BufferedReader(Counted(path)) if path.name == "samples.jsonl" else real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", opened)
    assert re.findall(r"Step (\d+)", Page(report([folder]))["Responses"]) == ["1", "5000"]
    assert 0 < sum(sizes) < (folder / "samples.jsonl").stat().st_size / 20


def test_a_run_that_trains_nothing_shows_the_mean_over_its_rows(tmp_path):
    folder = write_run(tmp_path / "run", {"rows": [3, 1], "reward": [1, 0]})
    rows = [{"question": "Sum?", "completion": f"{n}!", "reward": n, "reward/answer": str(n)} for n in (0, 1)]
    write_jsonl(folder / "outputs.jsonl", rows)
    shown = Page(report([folder]))
    assert "reward|0.75|" in shown[""] + "|"
    assert shown["Responses"].startswith('First rows|{"question": "Sum?"}|Best|1!|reward|1|answer|1|Worst|0!')


@pytest.mark.parametrize("runs", [1, 2])
def test_hostile_text_adds_no_markup(tmp_path, runs):
    shown = Page(report([hostile_run(tmp_path / str(number)) for number in range(runs)], tmp_path / "page.html"))
    assert not {"script", "img"} & {tag for tag, _ in shown.elements}
    assert not {"src", "href", "onerror", "onclick"} & {name for _, found in shown.elements for name in found}
    assert shown.sections["Responses"].count(HOSTILE) == 7 * runs  # the prompt, and two of completion, answer and label
    assert r"\ud800\x00" in shown["Responses"]
