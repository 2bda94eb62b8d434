"""A user's loss that restates a built-in algorithm must give that algorithm's run."""

import pytest
import torch

from support.offline import CHATS, PAIRS
from support.replay import ADAM
from support.runs import write_jsonl

LOSSES = """
import torch

def dpo(replies, beta):
    chosen, rejected = ((reply.logprobs - reply.reference_logprobs).sum() for reply in replies)
    return -torch.nn.functional.logsigmoid(beta * (chosen - rejected))

def imitation(replies):
    (reply,) = replies
    return {"loss": -reply.logprobs.sum(), "tokens": len(reply.logprobs)}

def leave_one_out(replies):
    rewards = torch.tensor([reply.reward for reply in replies])
    advantages = (rewards - rewards.mean()) * len(replies) / max(1, len(replies) - 1)
    loss = -(advantages * torch.stack([reply.logprobs.sum() for reply in replies])).mean()
    return {"loss": loss, "replies": len(replies)}

def each_token(replies): return replies[0].logprobs
def detached(replies): return replies[0].logprobs.sum().detach()
def namesakes(replies): return {"loss": replies[0].logprobs.sum(), "step": 7, "response_length": 1000}
def broken(replies): return 1 / 0
"""


@pytest.fixture
def own(runner):
    (runner.path / "mine.py").write_text(LOSSES)
    return lambda name: f"algorithm.path={runner.path}/mine.py:{name}"


def offline(runner, model_folder, rows, *given, name="run", train=None):
    data = write_jsonl(runner.path / f"{name}.jsonl", rows)
    arguments = [f"model.path={model_folder}", f"data.train={data}", f"data.eval={data}", f"output_dir={name}", *ADAM]
    assert runner.main([*arguments, "train.batch_size=4", "train.steps=3", *given]) == 0, runner.err
    return runner.folder(name)


def assert_same_learning(ours, theirs):
    norms = [[line["grad_norm"] for line in run.steps()] for run in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert min(norms[0]) > 0
    torch.testing.assert_close(ours.weights(), theirs.weights(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 1000])
def test_dpo_restated_is_dpo_however_it_is_split(runner, model_folder, own, tokens):
    mine = ["algorithm=custom_offline", own("dpo"), "algorithm.kwargs.beta=0.1", "algorithm.needs_reference=true"]
    ours = offline(runner, model_folder, PAIRS, *mine, f"train.micro_batch_tokens={tokens}")
    theirs = offline(runner, model_folder, PAIRS, "algorithm=dpo", name="dpo")
    assert_same_learning(ours, theirs)
    assert ours.lines()[-1]["eval/loss"] == pytest.approx(theirs.lines()[-1]["eval/loss"], rel=1e-4)


def test_demonstrations_are_averaged_over_rows(runner, model_folder, own):
    ours = offline(
        runner, model_folder, CHATS, "algorithm=custom_offline", own("imitation"), "algorithm.rows=demonstrations"
    )
    first, sft = ours.steps()[0], offline(runner, model_folder, CHATS, "algorithm=sft", name="sft").steps()[0]
    assert first["loss"] / first["custom/tokens"] == pytest.approx(sft["loss"], rel=1e-5)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_rloo_restated_is_rloo(runner, own, processes):
    common = [*ADAM, "train.batch_size=3", "generator.temperature=0.8"]
    train = runner.train if processes == 1 else runner.launch
    ours = train("algorithm=custom", own("leave_one_out"), f"cluster.processes={processes}", *common)
    theirs = runner.train("algorithm.advantage=leave_one_out", "algorithm.reduction=sum", *common, name="rloo")
    assert_same_learning(ours, theirs)
    assert ours.steps()[-1]["sampler_gap"] < 1e-4


def test_responses_without_a_reward_are_left_out(runner, own):
    runner.set_reward(
        "def score(completions, **_): return [[None, 1.0, 0.0, 0.5][n % 4] for n in range(len(completions))]"
    )
    assert runner.train("algorithm=custom", own("leave_one_out")).steps()[0]["custom/replies"] == 3


def test_its_numbers_never_replace_the_runs(runner, own):
    first = runner.train("algorithm=custom", own("namesakes")).steps()[0]
    assert (first["step"], first["custom/step"], first["custom/response_length"]) == (1, 7, 1000)
    assert first["response_length"] <= 6


def test_a_dry_run_calls_it_with_the_fields_that_the_run_would(runner, own):
    dry = ["algorithm=custom", "dry_run=true"]
    dpo = [*dry, own("dpo"), "algorithm.kwargs.beta=0.1", "algorithm.group_size=2"]
    assert runner.main(runner.arguments(*dpo)) == 1
    assert "'Tensor' and 'NoneType'" in runner.err
    for given in ([*dpo, "algorithm.needs_reference=true"], [*dry, own("leave_one_out")]):
        assert runner.main(runner.arguments(*given)) == 0, runner.err


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("each_token", [], "a tensor of no dimensions"),
        ("detached", [], "without a gradient"),
        ("broken", [], "return 1 / 0"),
        ("dpo", [], "missing a required argument: 'beta'"),
        ("imitation", ["algorithm.kwargs.bta=1"], "unexpected keyword argument 'bta'"),
        ("imitation", ["algorithm.reference.path=other"], "would go unused"),
        ("imitate", [], "Did you mean imitation?"),
    ],
)
def test_mistakes_are_named(runner, own, name, more, message):
    assert message in runner.error("algorithm=custom", own(name), *more)
