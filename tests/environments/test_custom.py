import collections
import itertools
import re
import signal

import pytest

from rlhf.generators.hf import HFGenerator
from support import tiny
from support.episodes import ONE_STEP, THINKING, assert_gradient_of_sequences, shown, teach
from support.layouts import layouts
from support.online_oracle import Oracle, flat, load
from support.replay import ADAM
from support.runs import read_jsonl, write_jsonl

ENDS_OFTEN = f"generator.eos_token_ids=[2,{','.join(map(str, range(10, 24)))}]"
EOS_IDS = [2, *range(10, 24)]
IMPORTS = "from rlhf.agent import *\n"
GUESSING = """
class Game(Environment):
    def reset(self, task):
        self.left = 1 + task.label % 3

    async def step(self, action):
        self.left -= 1
        digits = sum(map(str.isdigit, action))
        return Step(f"{digits}</s>!", digits + len(action) / 10, self.left == 0, {"left": self.left})
"""


def playing(runner, source, *settings, name="Game"):
    (runner.path / "game.py").write_text(IMPORTS + source)
    given = ["environment=custom", f"environment.path={runner.path}/game.py:{name}", "reward=environment"]
    typed = {setting.partition("=")[0] for setting in settings}
    usual = [ENDS_OFTEN, "generator.max_new_tokens=40", "environment.max_turn_tokens=5"]
    return [*(each for each in given + usual if each.partition("=")[0] not in typed), *settings]


def runs_of(sample):
    pairs = zip(sample["completion_mask"], sample["completion_ids"], strict=True)
    return [[token for _, token in run] for _, run in itertools.groupby(pairs, lambda pair: pair[0])]


def spoken(turn):
    return "".join(tiny.TOKENS[token] for token in (turn[:-1] if turn[-1] in EOS_IDS else turn))


def test_openings_that_differ_within_a_group_are_no_part_of_a_responses_length(runner):
    source = """
class Game(Environment):
    numbers = iter(range(100))

    def reset(self, task):
        return f"{next(self.numbers)} is the time, and a long task follows."

    def step(self, action):
        return Step(done=True)
"""
    run = runner.train(*playing(runner, source, "reward=output_length", "train.steps=1"))
    assert all(len(sample["completion_ids"]) > 40 for sample in run.samples())
    assert [sample["reward"] for sample in run.samples()] == [sum(s["completion_mask"]) / 40 for s in run.samples()]


def test_a_reward_that_holds_up_the_event_loop_times_out_no_environment(runner):
    runner.set_reward("""
import pathlib, time

def score(completions):
    if not (scored := pathlib.Path("scored")).exists():
        time.sleep(2.5)
        scored.touch()
    return [1] * len(completions)
""")
    source = """
import asyncio, os

class Game(Environment):
    seeds = []

    async def reset(self, task):
        self.seeds.append(task.seed)
        self.is_first = task.seed == self.seeds[0]

    async def step(self, action):
        while not (self.is_first or os.path.exists("scored")):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        return Step(done=True)
"""
    limits = ["environment.timeout_seconds=2", "environment.max_failed_share=1"]
    run = runner.train(*playing(runner, source, "reward=function", "train.steps=1", *limits))
    assert (run.steps()[0]["environment/failed"], len(run.samples())) == (0, 16)


def test_an_episode_is_the_sampled_ids_with_observations_in_the_template_between(runner):
    run = runner.train(*playing(runner, GUESSING), "train.steps=1", "train.batch_size=8")
    assert {len(sample["turns"]) for sample in run.samples()} == {1, 3, 5}
    for sample in run.samples():
        parts = runs_of(sample)
        for turn, between in zip(parts[::2], parts[1::2], strict=False):
            digits = sum(map(str.isdigit, spoken(turn)))
            closing = [] if turn[-1] in EOS_IDS else ["</s>"]
            expected = [*closing, "<|user|>", *f"{digits}</s>!", "</s>", "<|assistant|>"]
            assert [tiny.TOKENS[token] for token in between] == expected
        assert [turn["trained"] for turn in sample["turns"]] == [place % 2 == 0 for place in range(len(parts))]
        assert sample["completion"] == sample["turns"][-1]["content"]
        texts = list(map(spoken, parts[::2]))
        assert sample["reward"] == pytest.approx(sum(sum(map(str.isdigit, t)) + len(t) / 10 for t in texts))
    (line,) = run.steps()
    assert line["response_tokens"] == sum(sum(sample["completion_mask"]) for sample in run.samples())
    assert line["environment/turns"] == sum(1 + sample["label"] % 3 for sample in run.samples()) / 32
    assert line["environment/left"] == 0
    assert line["sampler_gap"] < 1e-4


PPO = Oracle(
    advantage="reward", whiten=True, epochs=2, mini_batches=2, beta=0.01, estimator="k1", kl_in_reward=True,
    critic="shared", gae_lambda=0.9,
)  # fmt: skip


@layouts("single", "fsdp context", "zero3")
def test_observations_are_in_no_loss_and_no_return(runner, model_folder, layout):
    settings = ["algorithm=ppo", "algorithm.critic.shared=true", "algorithm.gae_lambda=0.9", *ADAM, *layout]
    train = runner.train if layout == ["strategy=single"] else runner.launch
    PPO.check(train(*playing(runner, GUESSING, *settings, "train.micro_batch_tokens=80")), model_folder)


def test_a_plain_path_model_masks_them_too(runner):
    folder = tiny.save("llama with dynamic rope", runner.path / "start")
    run = runner.train(*playing(runner, GUESSING, *ADAM, f"model.path={folder}", "algorithm.reduction=responses"))
    Oracle(reduction="responses").check(run, folder)


def test_deterministic_episodes_resume_exactly_whatever_the_timing(runner):
    source = "import random, time\n" + GUESSING.replace("async def", "def").replace(
        "self.left -= 1", "self.left -= 1; time.sleep(random.random() / 50)"
    )
    settings = playing(runner, source, "deterministic=true", "environment.concurrency=6")
    whole = runner.train(*settings, name="whole")
    runner.train(*settings, "train.steps=1")
    runner.train(*settings).assert_same_run(whole)
    runner.train(*playing(runner, source, "environment.concurrency=3"), name="timed").assert_close_run(whole)
    assert "environment.max_turns: 8 -> 3" in runner.error(*playing(runner, GUESSING, "environment.max_turns=3"))


ENDLESS = "class Game(Environment):\n    def step(self, action): return Step('more', len(action))"


def test_turns_and_tokens_are_limited(runner):
    few_turns = runner.train(*playing(runner, ENDLESS, "environment.max_turns=2", "train.steps=1"))
    assert {(len(sample["turns"]), sample["finished"]) for sample in few_turns.samples()} == {(3, False)}
    few_tokens = runner.train(*playing(runner, ENDLESS, "generator.max_new_tokens=15", "train.steps=1"), name="b")
    assert max(len(sample["completion_ids"]) for sample in few_tokens.samples()) == 15
    assert all(sample["completion_mask"][-1] and not sample["finished"] for sample in few_tokens.samples())


def test_an_episode_that_is_never_paid_earns_0(runner):
    source = (
        "class Game(Environment):\n    def step(self, a): return Step(reward=1, done=True) if 'x' < a else Step('no')"
    )
    run = runner.train(*playing(runner, source, "environment.max_turns=3", "train.steps=1"))
    assert {sample["reward"] for sample in run.samples()} == {0, 1}


def test_an_environment_and_a_reward_in_one_file_share_it_and_episodes_are_scored_again(runner):
    source = """
seen = []
class Game(Environment):
    def step(self, action):
        seen.append(action)
        return Step("more")
def steps(completions): return [len(seen) + 100 * len(turns) for turns in completions]
"""
    data = write_jsonl(runner.path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "Hi"}]}])
    reward = ["reward=function", f"reward.function.path={runner.path}/game.py:steps"]
    run = runner.train(
        *playing(runner, source, *reward, "algorithm=generate", f"data.train={data}", "environment.max_turns=2")
    )
    again = runner.train(*reward, "algorithm=score", f"data.train={run.path}/outputs.jsonl", name="again")
    (line,) = read_jsonl(again.path / "outputs.jsonl")
    assert (line["input/reward"], line["reward"]) == (302, 300)


def test_plain_code_runs_concurrently(runner):
    source = """
import threading
everyone = threading.Barrier(16, timeout=60)
class Game(Environment):
    def step(self, action):
        return Step(reward=everyone.wait(), done=True)
"""
    run = runner.train(*playing(runner, source, "train.steps=1"))
    assert sorted(sample["reward"] for sample in run.samples()) == list(range(16))


def test_reset_may_give_each_episode_an_opening_of_its_own(runner, model_folder):
    source = """
import itertools
numbers = itertools.count()
class Game(Environment):
    def __init__(self, word): self.word = word
    def reset(self, task): return f"{self.word}{task.seed % 1000:03} {next(numbers) % 4}"
    def step(self, action): return Step(reward=len(action), done=True)
"""
    run = runner.train(*playing(runner, source, *ADAM, "environment.kwargs.word=go", "environment.concurrency=1"))
    for number, sample in enumerate(run.samples()):
        assert tiny.tokenizer().decode(sample["prompt_ids"])[:-4] == "<s><|user|>go"
        assert tiny.tokenizer().decode(runs_of(sample)[0]) == f"{number % 4}</s><|assistant|>"
        assert sample["prompt"] == tiny.tokenizer().decode(sample["prompt_ids"])[11:] + str(number % 4)
    assert max(line["sampler_gap"] for line in run.steps()) < 1e-4
    Oracle().check(run, model_folder)


OPENRLHF = """
import torch
class AgentInstance(AgentInstanceBase):
    def __init__(self, *args, **kwargs):
        self.turn = 0

    async def reset(self, states: dict, **kwargs):
        self.seen = states["observation"]
        return {"observation": self.seen}

    async def step(self, states: dict, **kwargs):
        assert states["observation_text"] == self.seen
        self.turn += 1
        feedback = f"<|user|>not {states['label']}<|assistant|>"
        self.seen += states["action_text"] + feedback
        states["sampling_params"].stop = list("0123456789")
        reward = torch.tensor([self.turn + len(states["action_text"]) / 8])
        return {
            "rewards": reward, "scores": torch.tensor(self.turn), "environment_feedback": feedback,
            "done": self.turn == 2, "sampling_params": states.get("sampling_params", None),
            "extra_logs": {"dummy": torch.tensor(0.5)},
        }

class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(AgentInstance)
"""


def test_an_agent_for_openrlhf_runs_with_its_import_changed(runner):
    run = runner.train(*playing(runner, OPENRLHF, "train.steps=1", "train.batch_size=8", name="AgentExecutor"))
    for sample in run.samples():
        first, between, second = runs_of(sample)
        assert [tiny.TOKENS[token] for token in between] == ["<|user|>", *f"not {sample['label']}", "<|assistant|>"]
        assert sample["reward"] == 3 + len(spoken(first) + spoken(second)) / 8
        assert not any(tiny.TOKENS[token].isdigit() for token in second[:-1])
    assert any(sample["completion"][-1:].isdigit() for sample in run.samples())
    assert (run.steps()[0]["environment/scores"], run.steps()[0]["environment/dummy"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("def step(self, action): return 1 / 0", 'game.py", line 5, in step'),
        ("def step(self, action): raise SystemExit", "step failed for"),
        ("def step(self, action): return Step(reward=float('nan'))", "gave nan as reward"),
        ("def step(self, action): return 'text', 1, True", "Return a Step"),
        ("async def step(self, action): raise __import__('asyncio').CancelledError", "step failed for"),
        ("def step(self, action): return Step([{'role': 'assistant', 'content': ''}])", "another role"),
        ("def step(self, action): return Step(None)", "gave the observation None"),
        ("def step(self, action): __import__('time').sleep(30)", "no answer within 0.5 s"),
        ("async def step(self, action): __import__('time').sleep(30)", "no answer within 0.5 s"),
        ("async def step(self, action): await __import__('asyncio').sleep(30)", "no answer within 0.5 s"),
    ],
)
def test_a_failing_environment_stops_the_run_and_is_closed(runner, step, expected, caplog):
    source = f"class Game(Environment):\n    def close(self):\n        open('closed', 'a').write('.')\n    {step}"
    patience = "0.5" if "sleep" in step else "60"
    assert expected in runner.error(*playing(runner, source, f"environment.timeout_seconds={patience}"))
    assert (runner.path / "closed").read_text() == "." * 16
    assert not [record for record in caplog.records if record.name == "asyncio"]


CLOSING = """
import asyncio, os, time
class Game(Environment):
    def close(self):
        open("closed", "a").write(".")
        {close}
    {step}
"""


def closings(runner):
    return len((runner.path / "closed").read_text())


def test_environments_are_closed_after_a_fault_of_the_generator(runner, monkeypatch):
    monkeypatch.setattr(HFGenerator, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.train(*playing(runner, CLOSING.format(close="", step="def step(self, action): pass")))
    assert closings(runner) == 16


@pytest.mark.parametrize(
    ("number", "step", "concurrency"),
    [
        (signal.SIGINT, "def step(self, action): os.kill(os.getpid(), {}); time.sleep(99)", 1),
        (signal.SIGTERM, "def step(self, action): time.sleep(0.2); os.kill(os.getpid(), {}); time.sleep(99)", 2),
        (signal.SIGTERM, "async def step(self, action): os.kill(os.getpid(), {}); await asyncio.sleep(99)", 16),
    ],
)
def test_environments_are_closed_after_a_signal(runner, number, step, concurrency):
    source = CLOSING.format(close="", step=step.format(int(number)))
    launch = runner.start(*playing(runner, source, f"environment.concurrency={concurrency}"))
    assert launch.wait() == 128 + number, launch.err
    assert closings(runner) == concurrency
    assert "Traceback" not in launch.err


def test_an_environment_that_fails_to_close_keeps_no_other_open(runner):
    source = CLOSING.format(close="1 / 0", step="def step(self, action): return Step(done=True)")
    assert "close failed for" in runner.error(*playing(runner, source))
    assert closings(runner) == 16


def test_mistakes_are_named(runner):
    assert "must derive from rlhf.agent.Environment" in runner.error(*playing(runner, "class Game: pass"))
    assert "has no method step" in runner.error(*playing(runner, "class Game(Environment): pass"))
    assert "kwargs don't fit" in runner.error(*playing(runner, ENDLESS, "environment.kwargs.level=1"))
    assert "needs episodes" in runner.error("reward=environment")
    assert "or environment=custom" in runner.error("environment.path=game.py:Game")
    hot = OPENRLHF.replace('.stop = list("0123456789")', ".temperature = 2")
    assert "Set generator.temperature" in runner.error(*playing(runner, hot, name="AgentExecutor"))
    runner.train(*playing(runner, GUESSING, "reward=math", "train.steps=1"), name="math")
    assert "The environment's rewards are left out" in runner.err


ALL_ROWS = ["train.batch_size=10", "train.sample_groups=10"]


def test_an_episode_waits_for_no_other_and_its_group_is_scored_when_it_ends(runner):
    source = """
import threading
scored = threading.Event()
class Game(Environment):
    def reset(self, task): self.is_slow, self.left = task.label == 0, 3
    def step(self, action):
        self.left -= 1
        return Step("more", not self.is_slow or scored.wait(60), self.left == 0)
def score(completions):
    scored.set()
    return [0] * len(completions)
"""
    rewards = ["reward=[environment,function]", f"reward.function.path={runner.path}/game.py:score"]
    run = runner.train(*playing(runner, source, *rewards, *ALL_ROWS, "train.steps=1", "algorithm.group_size=2"))
    assert [sample["reward"] for sample in run.samples()] == [3] * 20
    assert {"time/environment", "time/generate"} < read_jsonl(run.path / "metrics.jsonl")[0].keys()


def test_concurrency_caps_the_environments_that_are_open(runner):
    source = """
alive = set()
class Game(Environment):
    def __init__(self): alive.add(self)
    def step(self, action): return Step(reward=len(alive), done=True)
    def close(self): alive.remove(self)
"""
    run = runner.train(*playing(runner, source, "train.steps=1", "environment.concurrency=3", "deterministic=true"))
    assert max(sample["reward"] for sample in run.samples()) == 3


FLAKY = """
import asyncio, itertools
numbers = itertools.count()
class Game(Environment):
    async def reset(self, task):
        self.fails = task.label == 0 or (task.label % 2 and next(numbers) % 4 == 0)
        self.hangs = task.label == 1
    async def step(self, action):
        if self.fails:
            await asyncio.sleep(60) if self.hangs else 1 / 0
        return Step(reward=sum(map(ord, action)) % 5, done=True)
"""


@layouts("single", "fsdp")
def test_failed_episodes_are_counted_and_left_out_of_loss_and_baseline(runner, model_folder, layout):
    settings = [*ONE_STEP, *layout, *ALL_ROWS, "environment.timeout_seconds=1", "deterministic=true"]
    settings += [f"data.eval={runner.data}", "eval.samples=2", "environment.max_failed_share=0.5"]
    run = (runner.train if layout == ["strategy=single"] else runner.launch)(*playing(runner, FLAKY, *settings))
    assert collections.Counter(sample["label"] for sample in run.samples()) == {n: 4 - n % 2 for n in range(1, 10)}
    assert run.steps()[0]["environment/failed"] == 4 + 5
    assert run.lines()[0]["eval/environment/failed"] > 2
    assert "9 of 40 episodes failed, and are left out" in runner.err
    assert_gradient_of_sequences(run, model_folder)


def test_too_many_failures_stop_the_run_and_generate_writes_their_cause(runner):
    settings = playing(runner, FLAKY.replace("task.label == 1", "False"), "train.batch_size=10")
    assert "more than environment.max_failed_share=0.2" in runner.error(*settings, "environment.max_failed_share=0.2")
    run = runner.train(*settings, "environment.max_failed_share=0.5", "algorithm=generate", name="outputs")
    first = read_jsonl(run.path / "outputs.jsonl")[0]
    assert first["completion"] is None
    assert "ZeroDivisionError" in first["failure"]


@pytest.mark.parametrize(
    "extra",
    [
        "algorithm=grpo",
        "algorithm=ppo",
        "algorithm=dapo",
        "algorithm=reinforce_pp algorithm.kl.coef=0.1",
        "algorithm=rejection_sampling",
        "algorithm=iterative_dpo",
    ],
)
def test_a_step_in_which_all_episodes_fail_changes_nothing(runner, model_folder, extra):
    source = "class Game(Environment):\n    def step(self, action): 1 / 0"
    settings = ["environment.max_failed_share=1", f"data.eval={runner.data}", *extra.split()]
    run = runner.train(*playing(runner, source, *settings))
    assert [line["environment/failed"] >= 16 for line in run.steps()] == [True, True]
    assert flat(load(run.path / "model")).equal(flat(load(model_folder)))


SUMMARISING = """
class Game(Environment):
    turn = 0
    def step(self, action):
        self.turn += 1
        history = [{"role": "user", "content": "In short </s>"}] if self.turn == 2 else None
        return Step(f"{self.turn}!", sum(map(ord, action)) % 5, self.turn == 4, history=history)
"""


@layouts("single", "fsdp context")
def test_a_step_may_replace_the_history(runner, model_folder, layout):
    settings = [*ONE_STEP, *layout, "generator.max_new_tokens=16"]  # which a new history has afresh
    run = (runner.train if layout == ["strategy=single"] else runner.launch)(*playing(runner, SUMMARISING, *settings))
    for sample in run.samples():
        first, second = shown(sample)
        assert first.startswith(f"<s><|user|>{sample['prompt']}</s><|assistant|>{{")
        assert second.startswith("<s><|user|>In short </s></s><|user|>2!</s><|assistant|>{")
        assert "<|user|>3!</s><|assistant|>{" in second
        assert sample["sequences"][1]["ids"][:15].count(tiny.EOS) == 0
    assert_gradient_of_sequences(run, model_folder)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_each_turn_is_trained_in_the_context_that_a_template_with_reasoning_gave_it(runner, role):
    first = "<|user|>Hi</s><|assistant|>{<think>hm</think>A</s>}"
    then = "<|user|>And?</s><|assistant|>{<think>so</think>B</s>}"
    expected = [first + then] if role == "tool" else [first, "<|user|>Hi</s><|assistant|>A</s>" + then]
    # The first turn is taught twice, or rounding would decide whether it begins with its reasoning.
    folder = teach(runner.path / "start", THINKING, [re.sub("[{}]", "", text) for text in [expected[0], *expected]])
    source = f"""
class Game(Environment):
    def step(self, action): return Step([{{"role": "{role}", "content": "And?"}}], done=action.endswith("B"))
"""
    data = write_jsonl(runner.path / "row.jsonl", [{"prompt": "Hi"}])
    settings = [f"model.path={folder}", f"data.train={data}", "generator.top_k=1", "generator.eos_token_ids=2"]
    settings += ["generator.max_new_tokens=60", "environment.max_turn_tokens=30", "train.batch_size=1", "train.steps=1"]
    run = runner.train(*playing(runner, source, *settings))
    assert shown(run.samples()[0]) == [f"<s>{text}" for text in expected]
    assert run.steps()[0]["sampler_gap"] < 1e-4
