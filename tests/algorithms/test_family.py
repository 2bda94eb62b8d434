import pytest

from support.layouts import layouts
from support.online_oracle import Oracle
from support.replay import ADAM

UNEVEN = [
    *ADAM,
    f"generator.eos_token_ids=[{','.join(map(str, range(10, 24)))}]",
    "train.micro_batch_tokens=40",
    "train.sample_groups=10",
]
CASES = {
    "algorithm=dr_grpo": Oracle(advantage="centred", reduction="constant"),
    "algorithm=dapo": Oracle(high=0.28, mini_batches=4),
    "algorithm=gspo": Oracle(loss="gspo", low=3e-4, high=4e-4, reduction="responses", mini_batches=4),
    "algorithm=gspo algorithm.clip_low=0.2 algorithm.clip_high=0.3": Oracle(
        loss="gspo", high=0.3, reduction="responses", mini_batches=4
    ),
    "algorithm=cispo": Oracle(loss="cispo", low=1, high=4, mini_batches=4),
    "algorithm=cispo algorithm.clip_high=0.1": Oracle(loss="cispo", low=1, high=0.1, mini_batches=4),
    "algorithm=rloo algorithm.kl.coef=0.1": Oracle(
        advantage="leave_one_out", reduction="sum", beta=0.1, estimator="k1", kl_in_reward=True
    ),
    "algorithm=reinforce_pp algorithm.group_size=1 train.batch_size=10 algorithm.kl.coef=0.1 "
    "algorithm.gamma=0.9": Oracle(
        advantage="reward", whiten=True, gamma=0.9, beta=0.1, estimator="k1", kl_in_reward=True
    ),
    "algorithm=reinforce_pp algorithm.advantage=centred": Oracle(advantage="centred", whiten=True),
    "algorithm.update_epochs=2 algorithm.dual_clip=1.1 algorithm.entropy_coef=0.1 algorithm.ema_decay=0.7": Oracle(
        epochs=2, dual_clip=1.1, entropy_coef=0.1, ema_decay=0.7
    ),
    "algorithm.kl.coef=0.5 algorithm.kl.estimator=k2 algorithm.kl.controller=adaptive algorithm.kl.target=0.1 "
    "algorithm.kl.horizon=16": Oracle(beta=0.5, estimator="k2", adaptive=(0.1, 16)),
    "algorithm.kl.coef=0.5 algorithm.kl.estimator=k3_offpolicy algorithm.kl.placement=reward": Oracle(
        beta=0.5, estimator="k3_offpolicy", kl_in_reward=True
    ),
}


@pytest.mark.parametrize("settings", CASES)
def test_each_equals_the_oracle(runner, model_folder, settings):
    run = runner.train(*UNEVEN, "train.steps=3", *settings.split())
    assert any(line["grad_norm"] > 0 for line in run.steps())
    assert (CASES[settings].epochs * CASES[settings].mini_batches > 1) == ("update_kl" in run.steps()[0])
    CASES[settings].check(run, model_folder)


def test_a_rollouts_later_epochs_are_skipped_once_the_policy_has_moved_far(runner, model_folder):
    settings = ["algorithm.update_epochs=5", "algorithm.max_update_kl=0.001", "algorithm.entropy_coef=0.01"]
    run = runner.train(*UNEVEN, *settings)
    assert [line["skipped_epochs"] for line in run.steps()] == [3, 3]
    Oracle(epochs=5, max_update_kl=0.001, entropy_coef=0.01).check(run, model_folder)


@layouts("fsdp context", "zero3")
def test_whole_responses_and_whole_steps_are_seen_under_any_layout(runner, model_folder, layout):
    settings = (
        "algorithm=gspo algorithm.clip_low=0.2 algorithm.clip_high=0.2 algorithm.whiten=true algorithm.ema_decay=0.5"
    )
    run = runner.launch(*UNEVEN, *settings.split(), *layout)
    Oracle(loss="gspo", reduction="responses", mini_batches=4, whiten=True, ema_decay=0.5).check(run, model_folder)


@pytest.mark.parametrize("algorithm", ["dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo"])
def test_each_learns(runner, algorithm):
    settings = ["train.steps=12", "optimizer.lr=0.01", "algorithm.group_size=8", f"data.eval={runner.data}"]
    run = runner.train(f"algorithm={algorithm}", *settings, "model.gradient_checkpointing=false")
    before, after = (line["eval/reward/function"] for line in run.lines() if "eval/reward" in line)
    assert before < 0.3 < 0.6 < after


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("algorithm=rloo algorithm.group_size=1", "needs at least 2"),
        ("algorithm=reinforce_pp algorithm.group_size=1 algorithm.resample_rounds=1", "resample_rounds compares"),
        ("algorithm=cispo algorithm.dual_clip=3", "dual_clip would go unused"),
        ("algorithm.max_update_kl=0.1", "update_epochs above 1"),
        ("algorithm.kl.target=0.1", "kl.target would go unused"),
        ("algorithm.kl.controller=pid algorithm.kl.target=0.1", "kl.coef above 0"),
        ("algorithm=ppo algorithm.critic.shared=true algorithm.critic.warmup_steps=1", "a model of its own"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(runner, settings, expected):
    assert expected in runner.error(*settings.split())
