import re
from pathlib import Path

import pytest

from rlhf import durable
from rlhf.reporting.writer import ReportWriter
from support.reports import Page, write_run
from support.runs import REWARD

FAILS_IN_STEP_3 = """
def score(completions, trainer_state):
    assert trainer_state.global_step < 2
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


def step_in(path):
    return int(re.search(r"steps\|(\d+)", Page(path)[""])[1])


def test_the_report_is_refreshed_with_each_checkpoint_and_at_the_end(runner, monkeypatch):
    steps, write = [], durable.write_text

    def noted(path, text):
        write(path, text)
        steps.extend([step_in(path)] if path.name == "report.html" else [])

    monkeypatch.setattr(durable, "write_text", noted)
    run = runner.train("train.steps=5", "checkpoint.every=2", "reward=[math,function]", f"data.eval={runner.data}")
    assert steps == [2, 4, 5]
    page = Page(run.path / "report.html")
    assert "algorithm=grpo" in page[""]
    assert "eval/reward" in page[""]
    assert re.search("generate .*reward .*update .*eval ", page["Where the time went"])
    assert re.match(r"Step 1\|Count to \d!*\|Best\|.*\|answer\|", page["Responses"], re.DOTALL)


def test_a_failed_run_has_a_report_which_a_resume_takes_further(runner):
    runner.set_reward(FAILS_IN_STEP_3)
    assert runner.main(runner.arguments("train.steps=4")) == 1
    assert step_in(runner.path / "run/report.html") == 2
    runner.set_reward(REWARD)
    assert step_in(runner.train("train.steps=4").path / "report.html") == 4


def test_generate_and_score_have_reports(runner):
    generated = runner.train("algorithm=generate", "algorithm.group_size=4", "reward=function")
    scored = runner.train("algorithm=score", f"data.train={generated.path}/outputs.jsonl", name="scored")
    first, second = (Page(run.path / "report.html") for run in (generated, scored))
    assert re.match(r"First rows\|Count to \d!*\|Best\|", first["Responses"])
    assert second["Responses"].startswith(first["Responses"].partition("|Last rows")[0])


@pytest.mark.parametrize(("algorithm", "titles"), [("sft", {"Response"}), ("dpo", {"Chosen", "Rejected"})])
def test_an_offline_report_shows_the_loss_and_a_row(runner, algorithm, titles):
    page = Page(runner.learn(algorithm).path / "report.html")
    assert {"loss", "eval/loss"} <= set(page.sections[""])
    assert titles <= set(page.sections["Responses"])
    assert "Warnings" not in page.sections


def test_training_goes_on_if_the_report_cannot_be_written(runner):
    (runner.path / "run").mkdir()
    (mine := runner.path / "run/report.html").write_text("Mine")
    assert len(runner.train("checkpoint.every=1").steps()) == 2
    assert runner.err.count(f"Can't write {mine}") == 1
    assert mine.read_text() == "Mine"


def test_a_failed_refresh_leaves_the_last_report_whole_and_a_later_one_reads_only_new_lines(tmp_path, monkeypatch):
    folder = write_run(tmp_path / "run", {"loss": [4, 3]})
    (report := ReportWriter(folder)).refresh()
    metrics, write = folder / "metrics.jsonl", Path.write_text
    metrics.write_text((first := metrics.read_text()) + '{"step": 3, "loss": 2}\n')

    def fills_the_disk(path, text, **options):
        write(path, text[:100], **options)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fills_the_disk)
        report.refresh()
    assert step_in(folder / "report.html") == 2
    report.refresh()
    metrics.write_text(metrics.read_text().replace(first, "?" * len(first)) + '{"step": 4, "loss": 1}\n')
    report.refresh()
    assert "loss|4 → 1" in Page(folder / "report.html")[""]
