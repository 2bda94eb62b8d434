import re

import numpy as np
import pytest

from rlhf.config.command_line import plan
from rlhf.reporting.findings import findings
from rlhf.reporting.runs import find_runs
from rlhf.settings import leaves
from support.reports import write_run


def ramp(start, end, steps=20):
    return np.linspace(start, end, steps).tolist()


HEALTHY = {
    "constant_groups": ramp(0.9, 0.4),
    "finished": ramp(0.5, 0.95),
    "entropy": ramp(1, 0.5),
    "kl": ramp(0, 0.03),
    "sampler_gap": ramp(1e-6, 1e-5),
    "skipped_updates": ramp(0, 0),
}


@pytest.fixture
def found(tmp_path):
    def found(curves, algorithm="grpo"):
        (job,) = plan([f"algorithm={algorithm}"])
        (run,) = find_runs([write_run(tmp_path / "run", curves, **job.values)])
        for finding in findings(run):
            keys = set(re.findall(r"[a-z]+(?:\.[a-z_]+)+", finding.advice))
            assert keys
            assert keys <= dict(leaves(job.values)).keys()
        return {finding.title: finding.evidence for finding in findings(run)}

    return found


@pytest.mark.parametrize(
    ("change", "title", "evidence"),
    [
        ({"constant_groups": [0.1] * 16 + [0.8] * 4}, "Constant groups", "80%"),
        ({"finished": [1] * 16 + [0.6] * 4}, "Responses cut off", "40%"),
        ({"entropy": [1.5] * 10 + [0.2] * 10}, "Entropy collapse", "from 1.5 to 0.2"),
        ({"kl": [0.01] * 16 + [0.5] * 4}, "KL rising", "from 0.01 to 0.5"),
        ({"kl": [0] + [3] * 19}, "KL rising", "to 3 "),
        ({"sampler_gap": [0.01] * 16 + [0.04] * 4}, "Sampler gap rising", "from 0.01 to 0.04"),
        ({"skipped_updates": [1, 2] + [0] * 18}, "Updates skipped", "in 3 "),
    ],
)
def test_each_trouble_is_told_alone_and_names_real_keys(found, change, title, evidence):
    ((told, text),) = found(HEALTHY | change).items()
    assert told == title
    assert evidence in text


@pytest.mark.parametrize(
    "change", [{}, {"kl": [0] + [0.5] * 19}, {"sampler_gap": ramp(0.02, 0.02)}, {"kl": [None] * 20}]
)
def test_a_steady_run_has_no_warning(found, change):
    assert found(HEALTHY | change) == {}


def test_a_few_steps_show_no_trend(found):
    assert found({"finished": [1, 1, 1], "entropy": [2, 1, 0.1], "kl": [0, 0, 1]}) == {}


def test_falling_entropy_is_no_trouble_in_supervised_training(found):
    assert found({"entropy": ramp(3, 0.1)}, "sft") == {}


def test_advice_leaves_out_keys_that_the_algorithm_lacks(found):
    curves = {"constant_groups": ramp(1, 1), "finished": ramp(1, 1), "entropy": ramp(3, 0.1)}
    assert list(found(curves, "rejection_sampling")) == ["Constant groups", "Entropy collapse"]
