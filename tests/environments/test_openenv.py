import json
import os
import random
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import PIL.Image
import pytest

from rlhf.agent import Task
from rlhf.config.command_line import plan
from rlhf.config.validation import validate
from rlhf.data.chat import PromptFormat
from rlhf.errors import UserError
from support import tiny, vision
from support.runs import read_jsonl, write_jsonl

pytestmark = pytest.mark.openenv

OFFLINE = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
WITH_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}<|{{ m.role }}|>"
    '{{ m.content }}{% for c in m.tool_calls or [] %}<c>{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}</c>{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)


@contextmanager
def serving():
    script = Path(__file__).parents[1] / "support" / "openenv_servers.py"
    with subprocess.Popen([sys.executable, "-P", script], stdout=subprocess.PIPE, env=os.environ | OFFLINE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with serving() as (address, _):
        yield address


def chosen(url, *overrides):
    return "environment=openenv", f"environment.url={url}", "reward=environment", *overrides


def own_rows(runner, url, *overrides):
    """The command without the runner's data, as a user with only a server types it."""
    arguments = runner.arguments(*chosen(url, "generator.max_new_tokens=40", "environment.max_turn_tokens=5"))
    return [each for each in arguments if not each.startswith(("data.train=", "reward="))] + list(overrides)


def factory(url, *overrides, template=tiny.TEMPLATE):
    job = validate(plan(list(chosen(url, *overrides)))[0])
    return job.environment.build(PromptFormat(tiny.tokenizer(template), "auto", {}), job.generator)


@contextmanager
def episode(made, **columns):
    with closing(made.create()) as environment:
        (first,) = environment.reset(Task("Go.", "<|user|>Go.</s><|assistant|>", None, columns, 7))
        yield environment, first["content"]


def letters_reward(sample):
    letter, seed = sample["prompt"][-1]["content"].split()
    assert letter == random.Random(int(seed)).choice("GHIJKLMNOP")
    # The server reads special tokens as the sampled text has them, and without the spaces round it.
    said = [turn["content"] for turn in sample["turns"] if turn["role"] == "assistant"]
    return sum(character > letter for character in "".join(said)) / 10


def test_a_server_alone_is_enough_to_train_and_evaluate(runner, url):
    assert runner.main(own_rows(runner, f"{url}/letters", "data.eval_rows=3")) == 0, runner.err
    run = runner.folder()
    samples = [sample for sample in run.samples() if "advantage" in sample]
    assert len(samples) == 32
    for sample in samples:
        assert sample["reward"] == pytest.approx(letters_reward(sample))
        assert [turn["content"] for turn in sample["turns"] if turn["role"] == "user"] == ["Turn 1"]
    openings = {(sample["step"], sample["group"], json.dumps(sample["prompt"])) for sample in samples}
    assert len(openings) == len({opening for *_, opening in openings}) == 8
    assert run.steps()[0]["grad_norm"] > 0
    assert sum("eval/reward" in line for line in run.lines()) == 2


def test_episodes_queue_at_a_server_with_one_session(runner, url):
    small = "data.eval=null", "train.batch_size=2", "train.steps=1"
    assert runner.main(own_rows(runner, f"{url}/single", *small)) == 0, runner.err
    assert runner.err.count("takes 1 sessions at a time") == 1
    samples = runner.folder().samples()
    assert [sample["reward"] for sample in samples] == pytest.approx(list(map(letters_reward, samples)))
    assert len(samples) == 8


def test_a_users_rows_give_instructions_and_arguments_of_reset(runner, url):
    rows = write_jsonl(runner.path / "rows.jsonl", [{"prompt": f"Beat {c}.", "reset": {"letter": c}} for c in "xy"])
    settings = f"data.train={rows}", "algorithm=generate", "environment.kwargs.seed=5", "environment.max_turns=1"
    run = runner.train(*chosen(f"{url}/letters", *settings))
    for line, letter in zip(read_jsonl(run.path / "outputs.jsonl"), "xy", strict=True):
        assert line["reward"] == pytest.approx(sum(c > letter for c in line["completion"]) / 10)
    with episode(factory(f"{url}/letters", "environment.kwargs.seed=5"), reset='{"letter": "x"}') as (_, first):
        assert first == "Go.\n\nx 5"


def test_steps_agree_with_openenvs_own_client(url):
    from openenv import GenericEnvClient

    moves = [{"way": "up", "steps": 5}, {"way": "down", "steps": 2}]
    with GenericEnvClient(f"{url}/ladder").sync() as theirs, episode(factory(f"{url}/ladder")) as (ours, first):
        theirs.reset()
        assert first.startswith('Go.\n\nheight: 0\nlegal: ["up", "down"]\n\nReply with a JSON object')
        assert '"enum": ["up", "down"]' in first
        for move in moves:
            reply = f'Not {{"way": "left"}} but\n```json\n{json.dumps(move)}\n```'
            step, expected = ours.step(reply, reply), theirs.step(move)
            assert (step.reward, step.done) == (expected.reward, expected.done)
            assert step.observation.startswith(f"height: {expected.observation['height']}\n")
        assert (step.reward, step.done) == (1, True)


def test_a_reply_that_is_no_action_is_shown_to_the_model_and_the_episode_goes_on(url):
    complaints = {
        "up!": "Error: the reply has no JSON object",
        '{"way": "left", "steps": 1}': "Error: way: Input should be 'up' or 'down'",
        '{"way": "up"}': "Error: steps: Field required",
        '{"way": "up", "steps": 1, "fast": true}': "Error: fast: Extra inputs are not permitted",
    }
    with episode(factory(f"{url}/ladder", "environment.observation_fields=[height]")) as (environment, _):
        for reply, complaint in complaints.items():
            step = environment.step(reply, reply)
            assert (step.observation, step.reward, step.done) == (complaint, 0, False)
        step = environment.step("", '{"way": "up", "steps": 2}')
        assert (step.observation, step.metrics) == ("2", {"invalid_actions": 4})
        step = environment.step("", '{"way": "up", "steps": 13}')
        assert (step.done, step.metrics) == (True, {"invalid_actions": 5})


def test_an_action_of_one_field_may_be_given_as_its_value(url):
    with episode(factory(f"{url}/doubling")) as (environment, _):
        seen = [environment.step("", reply).observation for reply in (" 4\n", '{"number": 5}', "```\n6\n```", "x")]
    assert seen[:3] == ["8", "10", "12"]
    assert seen[3].startswith("Error: number: Input should be a valid integer")
    with episode(factory(f"{url}/letters"), reset={"letter": "y"}) as (environment, first):
        assert first == "Go.\n\ny 7"
        assert environment.step("", '{"message": "zz"}').reward == 0.2
        assert environment.step("", '{"other": "z"}').reward == 0.3  # both braces come after y too


def test_mcp_tools_are_called_through_the_chat_template(url):
    def call(name, **arguments):
        return f"<c>{json.dumps({'name': name, 'arguments': arguments})}</c>"

    made = factory(f"{url}/adder", template=WITH_TOOLS)
    (tool,) = made.template_arguments["tools"]
    assert (tool["function"]["name"], tool["function"]["parameters"]["required"]) == ("add", ["a", "b"])
    with episode(made) as (environment, first):
        assert first == "Go.\n\nMake 5"
        step = environment.step(call("add", a=1, b=1) + call("add", a=1, b=2) + call("sub") + '<c>{"name"')
        assert [message["content"][:6] for message in step.observation] == ["2", "3", "Error:", "Error:"]
        assert (step.reward, step.done) == (-0.5, False)
        step = environment.step(call("add", a=2, b=3) + call("add", a=0, b=0))
        assert (step.reward, step.done) == (1, True)
    with episode(made) as (environment, _):
        assert environment.step("I give up.").done


def test_mcp_tools_are_described_in_the_prompt_if_the_template_knows_none(url):
    with episode(factory(f"{url}/adder")) as (environment, first):
        assert "Adds two numbers." in first
        step = environment.step("", '{"name": "add", "arguments": {"a": 1, "b": 3}}')
        assert (step.observation, step.reward, step.done) == ("4", -0.25, False)
        assert environment.step("", "Done.").done


def test_an_mcp_tools_image_is_shown_to_a_model_that_sees_and_named_to_another(runner, url, monkeypatch):
    with episode(factory(f"{url}/camera")) as (environment, _):
        assert environment.step("", '{"name": "look", "arguments": {}}').observation == "Here:\n[image]"
    monkeypatch.setattr("rlhf.environments.openenv._json_object", lambda _: {"name": "look"})  # as the model's call
    vision.write_pictures(runner.path)
    rows = write_jsonl(runner.path / "rows.jsonl", [{"prompt": "Like <image>", "images": "0.png"}])
    settings = f"model.path={vision.save('qwen3_vl', runner.path / 'model')}", f"data.train={rows}", "train.steps=1"
    limits = "generator.max_new_tokens=60", "environment.max_turn_tokens=4", "environment.max_turns=2"
    for sample in runner.train(*chosen(f"{url}/camera", *settings, *limits)).samples():
        assert sample["prompt"][0]["content"].startswith("Like <image>\nLook\n\nTo call")
        assert sample["images"] == [str(runner.path / "0.png")]
        assert sample["turns"][1]["content"] == "Here:<image>"
        assert PIL.Image.open(*sample["turns"][1]["images"]).getcolors() == [(24 * 16, (255, 0, 0))]


@pytest.mark.parametrize(("fault", "shown"), [("raises", "the board fell over"), ("observes", "text: Input should")])
def test_an_error_of_the_environment_is_a_failure_and_no_reward(runner, url, fault, shown):
    assert runner.main(own_rows(runner, f"{url}/letters", f"environment.kwargs.fault={fault}", "data.eval=null")) == 1
    assert shown in runner.err
    assert "src/rlhf" not in runner.err


def test_failed_episodes_are_counted_and_left_out(runner, url):
    rows = write_jsonl(runner.path / "rows.jsonl", [{"prompt": "Go.", "reset": {"letter": c}} for c in "Gx"])
    faulty = f"data.train={rows}", "environment.kwargs.fault='at x'", "environment.max_failed_share=0.5"
    run = runner.train(*chosen(f"{url}/letters", *faulty, "train.batch_size=2", "train.steps=1"))
    assert [sample["prompt"][-1]["content"].split()[1] for sample in run.samples()] == ["G"] * 4
    assert run.steps()[0]["environment/failed"] == 4


def test_a_tool_that_times_out_is_a_failure_and_no_observation(url):
    with episode(factory(f"{url}/adder")) as (environment, _), pytest.raises(UserError, match="'add' timed out"):
        environment.step("", '{"name": "add", "arguments": {"a": -1, "b": 0}}')


def test_a_server_that_others_fill_is_reported(url, monkeypatch):
    monkeypatch.setattr("rlhf.environments.openenv_session._FULL_SECONDS", 0.5)
    with episode(factory(f"{url}/single")), pytest.raises(UserError, match=r"(?s)is full.*max_concurrent_envs"):
        episode(factory(f"{url}/single")).__enter__()


def test_a_server_that_dies_in_an_episode_is_reported():
    with serving() as (url, process), episode(factory(f"{url}/letters")) as (environment, _):
        process.kill()
        process.wait()
        with pytest.raises(UserError, match="doesn't answer"):
            environment.step("a", "a")


def test_a_wrong_address_or_field_is_refused(runner, url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "doesn't answer" in runner.error(*chosen(f"http://127.0.0.1:{unused.getsockname()[1]}"))
    assert "no OpenEnv schema (status 404)" in runner.error(*chosen(f"{url}/nothing"))
    assert "such as http://localhost:8000" in runner.error(*chosen("localhost:8000"))
    assert "It has metadata, text" in runner.error(*chosen(f"{url}/letters", "environment.observation_fields=[txt]"))
