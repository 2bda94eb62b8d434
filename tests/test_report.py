import subprocess
import sys

import pytest

from rlhf.report import main
from support.reports import Page, write_run


@pytest.fixture(autouse=True)
def _sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for lr, finished in (("1e-5", 0.5), ("3e-6", 1)):
        curves = {"reward": [0, finished], "finished": [finished] * 2}
        write_run(tmp_path / f"sweep/lr={lr}", curves, optimizer={"lr": float(lr)}, seed=7, output_dir=lr)


def test_a_sweep_is_set_side_by_side_without_torch(tmp_path):
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('rlhf.report', run_name='__main__')"
    assert b"sweep/report.html" in subprocess.check_output([sys.executable, "-c", code, "sweep"])
    page = Page(tmp_path / "sweep/report.html")
    assert "lr=3e-6|2|0.00 s|0 → 1|lr=1e-5|2|0.00 s|0 → 0.5" in page[""]
    assert page["Settings that differ"] == "lr=3e-6|lr=1e-5|optimizer.lr|3e-06|1e-05"
    assert page["Warnings"].startswith("Responses cut off|lr=1e-5|")
    assert "lr=3e-6" not in page["Warnings"]
    assert "seed|7" in page["Settings"]


def test_runs_of_one_name_are_told_apart_and_each_is_shown_once(tmp_path):
    write_run(tmp_path / "other/lr=1e-5")
    assert main(["other", "sweep/lr=1e-5", "sweep/../other"]) == 0
    page = Page(tmp_path / "comparison.html")
    assert page.sections[""][0] == "2 runs"
    assert {"other/lr=1e-5", "sweep/lr=1e-5"} <= set(page.sections[""])


def test_a_line_that_is_being_written_is_left_out(tmp_path):
    with (tmp_path / "sweep/lr=1e-5/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    assert main(["sweep/lr=1e-5", "-o", "new/page.html"]) == 0
    assert "steps|2|" in Page(tmp_path / "new/page.html")[""]


@pytest.mark.parametrize(
    ("arguments", "file", "content", "message"),
    [
        (["lost"], "a", "", "There is no folder lost"),
        (["a"], "a", "", "a is a file"),
        (["empty"], "empty/a", "", "empty holds no run"),
        (["sweep"], "sweep/lr=1e-5/metrics.jsonl", '{"step": 1}\n[1]\n', "metrics.jsonl, line 2"),
        (["sweep"], "sweep/lr=1e-5/metrics.jsonl", '{"step": NaN}\n', "metrics.jsonl, line 1"),
        (["sweep"], "sweep/lr=1e-5/config.yaml", "a: [", "config.yaml is damaged"),
        (["sweep"], "sweep/lr=1e-5/config.yaml", "", "config.yaml is damaged"),
        (["sweep", "-o", "mine.html"], "mine.html", "<p>Mine</p>", "would be overwritten"),
        (["sweep", "-o", "a/b.html"], "a", "", "Can't write a/b.html"),
    ],
)
def test_bad_input_gets_a_short_error_and_is_left_alone(tmp_path, capsys, arguments, file, content, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(content)
    assert main(arguments) == 1
    assert message in (error := capsys.readouterr().err)
    assert len(error.splitlines()) <= 2
    assert (tmp_path / file).read_text() == content
