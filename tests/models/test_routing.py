"""The balance loss, the experts' load and the replay of the sampler's routing."""

import pytest
import torch

from rlhf.models.packing import ROUTES, pack
from rlhf.models.probe import choose_recomputation
from rlhf.types import Branch, Group, Request
from support import oracle, tiny
from support.comparison import CPU
from support.episodes import ONE_STEP
from support.generation import generate
from support.layouts import case
from support.online_oracle import load

MIXTURES = ["qwen3_moe", "gpt_oss, a moe with sinks", "granitemoehybrid, with mamba", "nemotron_h"]


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [case("single", 999), case("single", 1), case("fsdp", 40), case("fsdp context", 60), case("zero3", 40)],
)
def test_the_balance_loss_is_that_of_the_whole_step_however_it_is_split(runner, layout, tokens):
    folder = tiny.save("qwen3_moe", runner.path / "start")
    settings = [*ONE_STEP, *layout, f"model.path={folder}", f"train.micro_batch_tokens={tokens}", "train.batch_size=3"]
    settings += ["model.balance_loss_coef=0.5", "model.gradient_checkpointing=true"]
    run = (runner.train if layout == ["strategy=single"] else runner.launch)(*settings)
    network, samples, state, (line,) = load(folder), run.samples(), run.state(), run.steps()

    def router_logits(sample):
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        return torch.stack(network(ids, output_router_logits=True).router_logits)[:, len(sample["prompt_ids"]) - 1 : -1]

    probabilities = torch.cat(list(map(router_logits, samples)), dim=1).softmax(-1)
    choices = torch.nn.functional.one_hot(probabilities.topk(2).indices, 4).sum(2).float().mean(1)
    balance = (4 * (choices * probabilities.mean(1)).sum(-1)).mean()
    (loss := oracle.grpo_loss(network, samples)[0] + 0.5 * balance).backward()
    found = torch.cat([10 * state[f"exp_avg/network.{name}"].flatten() for name, _ in network.named_parameters()])
    assert oracle.relative_error(found, oracle.gradient(network)) < 1e-4
    expected = [loss.item(), balance.item(), choices.amax(1).mean().item() / 0.5, (choices == 0).float().mean().item()]
    assert [
        line[name] for name in ("loss", "experts/balance_loss", "experts/max_load", "experts/unused")
    ] == pytest.approx(expected, rel=1e-4)


def chosen_in(model, batch):
    with model.routing.recording() as passes:
        logprobs = model(batch, 1.0).logprobs
    return passes[0].chosen.sort().values, logprobs


@pytest.mark.parametrize("family", MIXTURES)
def test_the_trainer_takes_the_samplers_experts_and_its_routers_still_learn(family):
    model, prompt = tiny.language_model(family), list(range(20, 29))
    (completions,) = generate(model, [Request(prompt, [1, 2, 3])], replay_routing=True)
    branches = [Branch(each.token_ids, per_token={ROUTES: torch.tensor(each.routes)}) for each in completions]
    batch = pack([Group(prompt, branches)], CPU)
    routes = batch.per_token(ROUTES).long().sort().values
    is_known = routes[:, 0, 0] >= 0
    assert int((~is_known).sum()) == 3
    own, logprobs = chosen_in(model, batch)
    assert own[is_known].equal(routes[is_known])
    model.replays_routing = True
    torch.testing.assert_close(chosen_in(model, batch)[1], logprobs)

    routers = [module.weight for module in model.modules() if type(module).__name__.endswith("Router")]
    for weight in routers:
        weight.data *= -1
    gradients = []
    for recomputation in (False, True):
        choose_recomputation(model, recomputation)
        replayed, logprobs = chosen_in(model, batch)
        assert replayed[is_known].equal(routes[is_known])
        gradients.append(torch.autograd.grad(logprobs[is_known].sum(), routers))
    torch.testing.assert_close(*gradients)
    assert all(each.any() for each in gradients[0])
    with model.adapter_off():
        assert not chosen_in(model, batch)[0][is_known].equal(routes[is_known])


# The sampler's routers are made to take other experts than the trainer's would, after a prompt.
ASTRAY = """
from rlhf.generators.decoders import SharedPromptDecoder
from rlhf.models.language_model import LanguageModel
import torch
states = LanguageModel.packed_states
def astray(model, places, input_ids, *others, routes=None, images=None):
    if others[1].__qualname__.startswith("SharedPromptDecoder.step"):
        routes = ((input_ids[:, None, None] + torch.tensor([0, 1])) % 4).expand(-1, 2, -1)
    return states(model, places, input_ids, *others, routes=routes, images=images)
LanguageModel.packed_states = astray
"""


@pytest.mark.parametrize(("layout", "extra"), [case("fsdp context", ""), case("ddp", "episodes")])
def test_replay_closes_the_gap_that_routing_opens(runner, layout, extra):
    settings = [*layout, f"model.path={tiny.save('qwen3_moe', runner.path / 'start')}", "algorithm.kl.coef=0.1"]
    if extra:
        (runner.path / "game.py").write_text(
            "from rlhf.agent import *\nclass Game(Environment):\n    def step(self, action): return Step('More')"
        )
        settings += ["environment=custom", f"environment.path={runner.path}/game.py:Game", "reward=function"]
        settings += ["environment.max_turn_tokens=4", "environment.max_turns=2", "generator.max_new_tokens=30"]
    replayed = runner.launch(*settings, "generator.replay_routing=true", before=ASTRAY)
    assert max(line["sampler_gap"] for line in replayed.steps()) < 1e-4
    assert runner.launch(*settings, before=ASTRAY, name="own").steps()[0]["sampler_gap"] > 0.05


@pytest.mark.parametrize("setting", ["generator.replay_routing=true", "model.balance_loss_coef=0.1"])
def test_a_dense_model_refuses_them(runner, setting):
    assert "is for a mixture of experts" in runner.error(setting)


@pytest.mark.parametrize("setting", ["algorithm.mini_batches=2", "algorithm.update_epochs=2"])
def test_the_balance_loss_takes_responses_without_an_advantage_in_several_updates(runner, setting):
    runner.set_reward("def score(completions): return [0.0] * len(completions)")
    folder = tiny.save("qwen3_moe", runner.path / "start")
    (line,) = runner.train(*ONE_STEP, f"model.path={folder}", "model.balance_loss_coef=0.5", setting).steps()
    assert line["loss"] == pytest.approx(0.5 * line["experts/balance_loss"])
    assert line["grad_norm"] > 0
    assert line["sampler_gap"] < 1e-4


def test_a_balanced_mixture_may_have_a_dense_critic(runner):
    policy, critic = (tiny.save(family, runner.path / family) for family in ("qwen3_moe", "qwen2"))
    settings = [f"model.path={policy}", f"algorithm.critic.path={critic}", "model.balance_loss_coef=0.1"]
    (line,) = runner.train(*ONE_STEP, "algorithm=ppo", *settings).steps()
    assert {"experts/balance_loss", "critic/loss"} <= line.keys()
