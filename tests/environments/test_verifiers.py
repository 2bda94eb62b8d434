import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from rlhf.agent import LLM, Task
from rlhf.errors import UserError
from support.servers import Server
from support.settings import job

newest, classic = pytest.mark.verifiers, pytest.mark.verifiers_classic
ENVIRONMENTS = Path(__file__).parents[1] / "support" / "verifiers_envs"


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.syspath_prepend(ENVIRONMENTS)
    monkeypatch.setenv("PYTHONPATH", str(ENVIRONMENTS), prepend=os.pathsep)  # for a tool's server


def command(runner, name, *overrides):
    """The runner's command without its data and reward, as a user with only an environment types it."""
    small = "train.batch_size=2", "algorithm.group_size=2", "train.steps=1"
    arguments = runner.arguments("environment=verifiers", f"environment.id={name}", "reward=environment", *small)
    return [each for each in arguments if not each.startswith(("data.train=", "reward="))] + list(overrides)


def train(runner, name, *overrides):
    assert runner.main(command(runner, name, *overrides)) == 0, runner.err
    return runner.folder()


def replies(sample):
    return [turn["content"] for turn in sample["turns"] if turn["role"] == "assistant"]


def digits_reward(sample):
    number = int(sample["prompt"][-1]["content"].removeprefix("Count to "))
    return 0.5 * sum(map(str.isdigit, "".join(replies(sample)))) + 0.01 * number


def settings(name, *overrides):
    return job("environment=verifiers", f"environment.id={name}", *overrides).environment


def answer(message):
    """A scripted model's reply, streamed if the request asks for that."""

    def respond(seen):
        whole = {"role": "assistant"} | message
        ending = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        head = {"id": "a", "created": 0, "model": "m"}
        if not seen.body.get("stream"):
            return head | {"object": "chat.completion", "choices": [ending | {"message": whole}]}
        chunk = head | {"object": "chat.completion.chunk", "choices": [ending | {"delta": whole}]}
        return 200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", {"Content-Type": "text/event-stream"}

    return respond


def play(environment, *messages, index=0):
    """Plays one task against a scripted model, and returns the outcome and what the model was sent."""
    program, server = environment.build(None, None), Server(*map(answer, messages))

    async def episode():
        async with program.lifetime():
            task = Task("", "", None, environment.rows("train")[index], 0)
            return await program.solve(task, LLM(base_url=f"{server.url}/v1", api_key="own-key", model="m"))

    try:
        return asyncio.run(episode()), server.seen
    finally:
        server.close()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("digits", ["environment.eval_kwargs.split=test", "environment.max_tasks=2"], marks=newest),
        pytest.param("someone/classic-digits", [], marks=classic),
    ],
)
def test_an_environment_trains_and_evaluates_on_its_own_data_and_rubric(runner, name, overrides):
    handler = signal.getsignal(signal.SIGTERM)
    run = train(runner, name, "generator.max_new_tokens=12", *overrides)
    samples = [sample for sample in run.samples() if "advantage" in sample]
    assert len(samples) == 4
    for sample in samples:
        assert sample["reward"] == pytest.approx(digits_reward(sample))
        assert sample["prompt"][0] == {"role": "system", "content": "Be brief."}
    (step,) = run.steps()
    assert step["reward"] == pytest.approx(0.5 * step["environment/digits"] + 0.01 * step["environment/number"])
    assert step["grad_norm"] > 0
    assert [line["eval/environment/number"] for line in run.lines() if "eval/reward" in line] == [100.5, 100.5]
    assert signal.getsignal(signal.SIGTERM) == handler


@newest
@pytest.mark.parametrize(("tokens", "turns"), [(60, 2), (5, 1)])
def test_an_env_that_leads_a_conversation_is_scored_when_turns_or_tokens_run_out(runner, tokens, turns):
    limits = "environment.max_turns=2", "environment.max_turn_tokens=4", f"generator.max_new_tokens={tokens}"
    samples = train(runner, "dialogue", "train.batch_size=1", *limits).samples()
    assert [len(replies(sample)) for sample in samples] == [turns] * 2
    for sample in samples:
        assert sample["reward"] == sum(len(reply.strip()) for reply in replies(sample))
    assert "has no data to evaluate on" in runner.err


@classic
@pytest.mark.parametrize(("tokens", "turns"), [(60, 3), (5, 1)])
def test_a_classic_conversation_is_scored_when_turns_or_tokens_run_out(runner, tokens, turns):
    limits = "environment.max_turns=3", "environment.max_turn_tokens=4", f"generator.max_new_tokens={tokens}"
    samples = train(runner, "classic_digits", "environment.kwargs.nags=true", "data.eval=null", *limits).samples()
    assert [len(replies(sample)) for sample in samples] == [turns] * 4
    for sample in samples:
        assert sample["reward"] == pytest.approx(digits_reward(sample))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("digits", ["environment.kwargs.fault=raises"], marks=newest),
        pytest.param("classic_digits", ["environment.kwargs.fault=raises"], marks=classic),
        pytest.param(
            "classic_digits", ["environment.kwargs.fault=responds", "environment.kwargs.nags=true"], marks=classic
        ),
    ],
)
def test_an_error_in_the_environment_fails_the_episode_and_pays_nothing(runner, name, overrides):
    limits = "environment.max_turns=2", "environment.max_turn_tokens=4", "generator.max_new_tokens=60"
    half = "environment.max_tasks=2", "environment.max_failed_share=0.5", "data.eval=null"
    run = train(runner, name, *limits, *half, *overrides)
    assert [sample["prompt"][-1]["content"] for sample in run.samples()] == ["Count to 0"] * 2
    assert run.steps()[0]["environment/failed"] == 2
    assert "fell over" in runner.err


@classic
def test_a_classic_environments_own_time_out_fails_the_episode():
    slow = settings(
        "classic_digits", *(f"environment.kwargs.{each}" for each in ("nags=true", "fault=hangs", "timeout=0.5"))
    )
    with pytest.raises(UserError, match="own timeout_seconds"):
        play(slow, {"content": "1"}, index=1)


@newest
def test_a_rubric_that_times_out_fails_the_episode():
    slow = settings("digits", "environment.kwargs.fault=hangs", "environment.config.agent.timeout.scoring=0.1")
    with pytest.raises(UserError, match="scoring_timeout"):
        play(slow, {"content": "1"})


@newest
def test_a_tasksets_tools_are_offered_and_called_and_there_is_no_shell():
    call = {"name": "book_reverse", "arguments": '{"word": "stressed"}'}
    calling = {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": call}]}
    step, (first, second) = play(settings("lookup"), calling, {"content": "desserts"})
    assert [tool["function"]["name"] for tool in first.body["tools"]] == ["book_reverse"]
    assert {name.lower(): value for name, value in first.headers.items()}["authorization"] == "Bearer own-key"
    assert second.body["messages"][-1]["content"] == "desserts"
    assert (step.reward, step.metrics) == (1, {"right": 1})


@newest
def test_the_models_code_runs_on_this_machine_only_if_the_user_says_so(tmp_path):
    reply, executes = {"content": f"touch {tmp_path}/ran"}, "environment.kwargs.fault=executes"
    with pytest.raises(UserError, match=r"(?s)wants to run sh.*runtime.type"):
        play(settings("digits", executes), reply)
    assert not (tmp_path / "ran").exists()
    step, _ = play(settings("digits", executes, "environment.config.agent.runtime.type=subprocess"), reply)
    assert (tmp_path / "ran").exists()
    assert step.reward == 0.5


@newest
@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("digits", "environment.config.agent.harness.id=bash", "environment.config.agent.runtime.type"),
        ("digits", "environment.kwargs.task.judges=[{id:reference}]", "environment.kwargs.task.judges.0.base_url"),
        ("digits", "environment.kwargs.task.judges=[{id:decision}]", "task.judges.0.base_url"),
        ("digits", "environment.kwargs.spilt=test", "environment.kwargs.spilt: Extra inputs"),
        ("digits", "environment.eval_kwargs.spilt=test", "environment.eval_kwargs.spilt: Extra inputs"),
        ("classic_digits", "seed=0", "pip install verifiers==0.3.1"),
        ("no-such-thing", "seed=0", "there is no module no_such_thing"),
    ],
)
def test_a_cloud_default_or_a_mistake_is_refused_when_the_taskset_loads(name, override, message):
    with pytest.raises(UserError, match=message):
        settings(name, override).rows("train")


@newest
def test_a_role_that_is_not_for_training_needs_a_model_of_its_own():
    simulated = settings("digits", "environment.config.id=user-sim", "environment.max_turns=1")
    with pytest.raises(UserError, match=r"environment\.config\.user\.client\.base_url"):
        play(simulated, {"content": "Hello"})


@classic
def test_an_empty_reply_is_a_bad_answer_and_no_failure():
    step, _ = play(settings("classic_digits"), {"content": ""})
    assert (step.reward, step.metrics["digits"]) == (0, 0)


@classic
@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("classic_digits", "environment.kwargs.nag=true", "don't fit its load_environment"),
        ("classic_digits", "environment.kwargs.fault=groups", "scores whole groups"),
        ("classic_digits", "environment.kwargs.fault=judges", "judge would call OpenAI"),
        ("classic_digits", "environment.kwargs.fault=sandbox", "set PRIME_API_KEY"),
        ("classic_digits", "environment.config.agent.max_turns=1", "is for tasksets"),
        ("dialogue", "seed=0", "has no load_environment"),
    ],
)
def test_a_classic_environment_that_cannot_run_is_refused_when_it_loads(name, override, message, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    for variable in ("OPENAI_BASE_URL", "PRIME_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(UserError, match=message):
        settings(name, override).rows("train")


def test_an_environments_data_needs_an_environment_that_has_some(runner):
    assert "needs an environment with data of its own" in runner.error("data.train=environment:train")
