"""Real files in their sources' layouts, where a folder of them lies beside the checkout."""

import re
from contextlib import chdir
from pathlib import Path

import pytest

from rlhf.data.shapes.demonstrations import Demonstrations, Documents
from rlhf.data.shapes.preferences import LabelledReplies, Pairs
from rlhf.data.shapes.prompts import Prompts
from rlhf.data.shapes.steps import LabelledSteps
from support import templates
from support.prepared import branches, data_settings, sets_of

ROOT = Path(__file__).parents[2]
FILES = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not FILES.is_dir(), reason="needs ../shared/data")


def load(kind, path, **options):
    settings = data_settings(train=str(path), max_bad_share=0)
    return sets_of(kind, settings, tokenizer=templates.tokenizer("qwen2.5"), **options).train


@pytest.mark.parametrize(
    ("name", "kind", "rows"),
    [
        ("gsm8k_test.jsonl", Demonstrations, 1319),
        ("math500.jsonl", Demonstrations, 500),
        ("math500.jsonl", Prompts, 500),
        ("math_cot_model_outputs.jsonl", Prompts, 100),
        ("sharegpt_preference_pairs.json", Pairs, 300),
        ("kto_unpaired_preferences.json", LabelledReplies, 300),
        ("sharegpt_tool_calls.json", Demonstrations, 300),
        ("sharegpt_identity_conversations.json", Demonstrations, 500),
        ("openai_messages_function_calls.jsonl", Demonstrations, 96),
        ("openai_messages_tool_calls.jsonl", Demonstrations, 12),  # five more name images or videos
        ("gpteacher_instructions.json", Demonstrations, 1923),
        ("alpaca_identity.json", Demonstrations, 91),
        ("prm800k_samples.jsonl", LabelledSteps, 6),
        ("math_shepherd_samples.jsonl", LabelledSteps, 7),
        ("c4_text.jsonl", Documents, 300),
        ("wikipedia_text.txt", Documents, 30),
    ],
)
def test_a_standard_shape_needs_no_settings(name, kind, rows):
    assert len(load(kind, FILES / name)) == rows


def test_the_manuals_conversions(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for file in FILES.iterdir():
        (tmp_path / file.name).symlink_to(file)
    with chdir(tmp_path):
        exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/data.md").read_text())), {})

    def labels(kind, name):
        examples = load(kind, tmp_path / name, is_for_scorer=True)
        return [label for branch in branches(examples) for label in branch.labels]

    assert len(load(Pairs, tmp_path / "mt_bench.jsonl")) == 200
    assert len(load(Pairs, tmp_path / "pandalm.jsonl")) > 850
    assert len(labels(LabelledReplies, "reviews.jsonl")) == 10605
    assert labels(LabelledSteps, "mistakes.jsonl").count(0) == 300 - 62
    assert sum(labels(LabelledReplies, "solutions.jsonl")) == 1541
    assert sum(labels(LabelledReplies, "samples.jsonl")) == 728
