import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from support import tiny
from support.layouts import case, layouts
from support.online_oracle import Oracle
from support.replay import ADAM

PPO = [
    *ADAM,
    "algorithm=ppo",
    "algorithm.critic.lr=0.01",
    "algorithm.kl.coef=0.1",
    f"generator.eos_token_ids=[{','.join(map(str, range(10, 24)))}]",
    "train.batch_size=3",
    "train.micro_batch_tokens=40",
]
STATEFUL = [
    "algorithm.kl.controller=pid",
    "algorithm.kl.target=0.05",
    "algorithm.kl.lr=0.02",
    "algorithm.ema_decay=0.5",
]


def oracle(critic="separate", **changes):
    settings = {"advantage": "reward", "whiten": True, "epochs": 2, "mini_batches": 2, "gae_lambda": 0.95}
    return Oracle(critic=critic, beta=0.1, estimator="k1", kl_in_reward=True, **settings | changes)


def reward_model(folder, labels=1):
    torch.manual_seed(3)
    network = AutoModelForSequenceClassification.from_config(tiny.network("qwen2", num_labels=labels).config)
    network.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return network.eval()


@pytest.mark.parametrize("critic", ["separate", "shared"])
@layouts("single", "ddp", "fsdp context", "zero2", "zero3")
def test_it_equals_the_oracle(runner, model_folder, layout, critic):
    train = runner.train if layout == ["strategy=single"] else runner.launch
    run = train(*PPO, "train.steps=3", f"algorithm.critic.shared={critic == 'shared'}", *layout)
    assert any(line["critic/clip_fraction"] > 0 for line in run.steps())
    oracle(critic).check(run, model_folder)


@pytest.mark.parametrize(
    "family", ["gpt2", "phi with a head bias", "lfm2, a convolutional hybrid", "llama with dynamic rope"]
)
def test_other_families_with_a_discount_and_a_warm_up(runner, family):
    folder = tiny.save(family, runner.path / "start")
    run = runner.train(*PPO, f"model.path={folder}", "algorithm.gamma=0.8", "algorithm.critic.warmup_steps=1")
    assert [(line["lr"], line["grad_norm"] > 0, line["kl"]) for line in run.steps()] == [(0, False, 0), (0.01, True, 0)]
    oracle(gamma=0.8, warmup_steps=1).check(run, folder)


@layouts("single", "fsdp")
def test_a_critic_starts_from_a_reward_model_and_its_head(runner, model_folder, layout):
    network = reward_model(runner.path / "rm")
    head = torch.nn.Linear(32, 1)
    head.weight.data, head.bias.data = network.score.weight.data, torch.zeros(1)
    train = runner.train if layout == ["strategy=single"] else runner.launch
    run = train(*PPO, f"algorithm.critic.path={runner.path / 'rm'}", *layout)
    assert "head starts from the reward model's `score`" in runner.err
    oracle().check(run, model_folder, critic=(network.base_model, head))


def test_a_classifier_of_several_labels_is_no_critic(runner):
    reward_model(runner.path / "rm", labels=2)
    assert "gives 2 numbers" in runner.error(*PPO, f"algorithm.critic.path={runner.path / 'rm'}")


@pytest.mark.parametrize(
    ("layout", "shared"),
    [case("single", "true"), case("single", "false"), case("fsdp", "false"), case("zero3", "false")],
)
def test_critic_controller_and_average_resume_exactly(runner, layout, shared):
    train = runner.train if layout == ["strategy=single"] else runner.launch
    settings = [*PPO, *STATEFUL, f"algorithm.critic.shared={shared}", *layout]
    whole = train(*settings, "train.steps=3", name="whole")
    assert len({line["kl_coef"] for line in whole.steps()}) == 3
    train(*settings, "train.steps=1")
    resumed = train(*settings, "train.steps=3")
    resumed.assert_same_run(whole)
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)
    assert (resumed.path / "model/ema/model.safetensors").read_bytes() == (
        whole.path / "model/ema/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("shared", ["true", "false"])
def test_lora_trains_adapters_and_the_value_head_and_exports_a_plain_model(runner, shared):
    run = runner.train(*PPO, *STATEFUL, "model.lora.rank=2", f"algorithm.critic.shared={shared}")
    state = run.state()
    assert state[f"{'' if shared == 'true' else 'critic/'}weight/value_head.weight"].any()
    assert all("lora_" in key or "value_head" in key or key.startswith("kl/") for key in state)
    for folder in ("model", "model/ema"):
        _, report = AutoModelForCausalLM.from_pretrained(run.path / folder, output_loading_info=True)
        assert not any(report.values())


def test_a_response_without_a_reward_teaches_neither_model(runner):
    runner.set_reward("def score(completions): return [None] * len(completions)")
    for line in runner.train(*PPO).steps():
        assert (line["grad_norm"], line["critic/grad_norm"], line["critic/explained_variance"]) == (0, 0, None)


def test_a_critic_that_stalls_alone_leaves_no_checkpoint_with_the_policy_a_step_ahead(runner, monkeypatch):
    monkeypatch.setattr("rlhf.objectives.values.value_loss", lambda values, *_: (values * torch.nan, values > 0))
    assert "was not finite" in runner.error("algorithm=ppo", "train.steps=5", "checkpoint.every=5")
    assert (len(runner.folder().steps()), runner.folder().checkpoints()) == (2, [])


@pytest.mark.parametrize("setting", ["ppo reference", "ppo critic", "iterative_dpo reference"])
def test_rollouts_must_fit_the_context_of_the_other_model(runner, setting):
    short = tiny.save("gpt2", runner.path / "short", n_positions=64)
    settings = "algorithm={} algorithm.{}.path={}".format(*setting.split(), short).split()
    error = runner.error(*settings, "generator.max_new_tokens=60")
    assert f"algorithm.{setting.split()[1]}.path: this model reads at most 64 tokens" in error
    assert "Loaded" not in error
    assert len(runner.train(*settings, "train.steps=1").steps()) == 1
