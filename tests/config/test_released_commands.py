"""Every command of the first release's manual, and odd ones besides, composes to the values that it gave then.

The first line of stored/commands.jsonl holds that release's defaults, and each other line how a command's jobs differ.
"""

import json
import re
import shlex
from pathlib import Path

import pytest

from rlhf.config.command_line import plan
from rlhf.settings import leaves
from support.pages import ROOT, read

DEFAULTS, *COMMANDS = map(json.loads, read(ROOT / "tests/stored/commands.jsonl").splitlines())


@pytest.mark.parametrize("released", COMMANDS, ids=lambda released: released["command"][:80])
def test_a_released_command_composes_to_the_same_values(released, monkeypatch):
    monkeypatch.chdir(ROOT)
    for composition, job in zip(plan(shlex.split(released["command"])), released["jobs"], strict=True):
        expected = {key: value for key, value in DEFAULTS.items() if key not in job["absent"]} | job["differ"]
        values = dict(leaves(composition.values))
        values["output_dir"] = re.sub(r"^outputs/\d{4}-[\d_-]+_[0-9a-f]{4}", "outputs/DATED", values["output_dir"])
        for each in (values, expected):
            each["output_dir"] = str(Path(each["output_dir"]).expanduser())
        assert {key: repr(values.get(key, "absent")) for key in expected} == {k: repr(v) for k, v in expected.items()}
        assert values.keys().isdisjoint(job["absent"])
