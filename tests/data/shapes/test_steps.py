import pytest

from rlhf.data.shapes.steps import LabelledSteps
from rlhf.errors import UserError
from support import tiny
from support.prepared import A, U, branches, chat, runs

ASKED = f"<s>{U}Q</s>{A}"


@pytest.fixture
def labelled(prepare):
    """For each solution, the text that the model has read wherever it is given a label, with that label."""

    def labelled(row, **keys):
        (example,) = prepare(LabelledSteps, [row], is_for_scorer=True, **keys)
        return [list(zip(read(example.groups[0], each), each.labels, strict=True)) for each in branches([example])]

    def read(group, branch):
        seen = []
        for is_trained, ids in runs(group, branch):
            if is_trained:
                yield tiny.tokenizer().decode(seen)
            seen += ids

    return labelled


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completions": ["Step 1: x", "Step 2: y"], "labels": [True, False]},
        {"prompt": chat("Q"), "steps": ["Step 1: x", "Step 2: y"], "label": ["+", "-"]},
        {"input": "Q Step 1: x ки\nStep 2: y ки", "label": ["+", "-"]},
        {"input": "Q Step 1: x ки\nStep 2: y ки", "label": " Q Step 1: x +\nStep 2: y  -", "task": "sums"},
    ],
    ids=["TRL", "chat", "OpenRLHF", "Math-Shepherd"],
)
def test_each_step_is_labelled_at_its_separator(labelled, row):
    assert labelled(row) == [[(f"{ASKED}Step 1: x\n", 1), (f"{ASKED}Step 1: x\nStep 2: y\n", 0)]]


def test_signs_within_a_step_are_no_labels(labelled):
    row = {"input": "Q Step 1: 1 - 2 + 3 ки", "label": "Q Step 1: 1 - 2 + 3 -"}
    assert labelled(row) == [[(f"{ASKED}Step 1: 1 - 2 + 3\n", 0)]]


def test_soft_and_missing_labels_and_a_marker_of_ones_own(labelled):
    row = {"input": "x # y # z #", "label": [0.25, None, 1]}
    assert labelled(row, step_marker="#", separator=";") == [[("<s>x;", 0.25), ("<s>x;y;z;", 1)]]


def test_prm800k_gives_the_path_taken_and_each_rated_alternative(labelled):
    def step(offers, chosen=None, human=None):
        completions = [{"text": text, "rating": rating, "flagged": None} for text, rating in offers.items()]
        return {"completions": completions, "chosen_completion": chosen, "human_completion": human and {"text": human}}

    steps = [step({"p": -1, "q": 0, "unrated": None}, chosen=1), step({"r": -1}, human="s"), step({"t": -1})]
    row = {"question": {"problem": "Q", "ground_truth_answer": "7"}, "label": {"steps": steps, "total_time": 5}}
    assert labelled(row) == [
        [(f"{ASKED}q\n", 1), (f"{ASKED}q\ns\n", 1)],
        [(f"{ASKED}p\n", 0)],
        [(f"{ASKED}q\nr\n", 0)],
        [(f"{ASKED}q\ns\nt\n", 0)],
    ]


def test_a_cut_keeps_the_labels_of_whole_steps(labelled):
    row = {"prompt": "Q", "completions": ["x", "yyyy"], "labels": [True, False]}
    assert labelled(row, limit=9, overlong="truncate") == [[(f"{ASKED}x\n", 1)]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "completions": ["x", "y"], "labels": [True]}, "has 1 for 2"),
        ({"input": "Q x ки y ки", "label": "Q z + y -"}, "isn't 'input' with"),
        ({"input": "Q x", "label": ["+"]}, r"(?s)no steps column.*data\.step_marker"),
        ({"question": {"problem": "Q"}, "label": {"steps": [{"text": "x"}]}}, "as PRM800K has them"),
    ],
)
def test_faults_are_named(labelled, row, message):
    with pytest.raises(UserError, match=message):
        labelled(row)
