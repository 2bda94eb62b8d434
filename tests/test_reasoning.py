import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.data.chat import reply_text
from rlhf.generators.hf import HFGenerator
from rlhf.reasoning import TAGS
from rlhf.rewards.external.openrlhf import RewardRequest
from rlhf.types import Completion
from support import tiny
from support.runs import read_jsonl, write_jsonl
from support.settings import response

CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
ASKED = CHATML.format("Q")


def parts(reply, prompt=ASKED):
    given = response(reply, content=prompt)
    return given.reasoning, given.answer


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        ("7", "", "7"),
        ("<think>\nadd\n</think>\n\n7", "add", "7"),
        ("add</think>7", "add", "7"),
        ("<think>maybe 7", "maybe 7", ""),
        ("<think>add</think>7<think>or", "add\nor", ""),
        ("<think>a</think>1<think>b</think>2", "a\nb", "1\n2"),
        ("<think>a</think>b</think>7", "a\nb", "7"),
        ("<think>a<think>b</think>7", "a\nb", "7"),
        ("<think>end with `</think>` and 7", "end with `</think>` and 7", ""),
        ('Write "<think>" first.', "", 'Write "<think>" first.'),
        ('<think>say "a"</think>"a"', 'say "a"', '"a"'),
        ("[THINK]a</think>b[/THINK]7", "a</think>b", "7"),
        ("<|channel>thought\nadd<channel|>7", "add", "7"),
    ],
)
def test_a_reply_is_split(reply, reasoning, answer):
    assert parts(reply) == (reasoning, answer)


@pytest.mark.parametrize(
    "prompt",
    [
        ASKED + "<think>\n",
        ASKED + "<think>\nOkay, so",
        CHATML.format("Use <think> and </think>.") + "<think>",
        "<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\nFirst,",
        "<|start_header_id|>assistant<|end_header_id|>\n\n<think>First,",
        "User: Q\nAssistant: <think> First,",
        "[INST]Q[/INST][THINK]First,",
        "Q <think>",
    ],
)
def test_these_prompts_leave_the_model_reasoning(prompt):
    assert parts("maybe 7", prompt) == ("maybe 7", "")


@pytest.mark.parametrize(
    "prompt",
    [
        ASKED + "<think>\n\n</think>\n\n",
        ASKED + "<think>a</think>The answer is",
        CHATML.format("Begin with <think>"),
        CHATML.format("<think> is which tag?"),
        CHATML.format("Assistant: <think> is how you begin."),
        ASKED + "<think>cut off<|im_end|>\n" + ASKED,
        "Reason after <think>, please.\nQ:",
        "<think> is which tag?",
    ],
)
def test_these_prompts_do_not(prompt):
    assert parts("7", prompt) == ("", "7")


WORDS = st.text("ab7<>/ \n", max_size=6).map(lambda text: f"x{text}y")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(list(TAGS)), st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3), st.booleans())
def test_the_parts_come_back_whoever_writes_the_first_tag(tag, blocks, is_cut_off):
    reply = "".join(f"{tag}{thought}{TAGS[tag]}{words}" for thought, words in blocks) + f"{tag}so" * is_cut_off
    thoughts, words = zip(*blocks, strict=True)
    expected = "\n".join(thoughts) + "\nso" * is_cut_off, "" if is_cut_off else "\n".join(words)
    assert parts(reply) == parts(reply.removeprefix(tag), ASKED + tag) == expected


@pytest.mark.parametrize(
    ("tokens", "reply"),
    [
        (["<think>", "</think>"], "<think>add them</think>7"),
        (["[THINK]", "[/THINK]"], "[THINK]add them[/THINK]7"),
        (["<|channel>", "<channel|>"], "<|channel>thought\nadd them<channel|>7"),
    ],
)
def test_tags_are_the_only_special_tokens_that_a_reply_keeps(tokens, reply):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*tokens, "<unlisted>"], special_tokens=True)
    ids = tokenizer.encode(f"<|user|>{reply}<unlisted></s>")
    assert reply_text(tokenizer, ids) == reply
    assert reply_text(tokenizer, tokenizer.encode("7<unlisted></s>")) == "7"


def test_a_reward_server_splits_as_the_run_does():
    prompt = ASKED + "<think>\n"
    queries = RewardRequest(query=[f"{prompt}add</think>7<|im_end|>", f"{prompt}maybe 7"], prompts=[prompt] * 2)
    for request in (queries, RewardRequest(query=queries.query)):
        assert ["7" in each.answer for each in request.responses()] == [True, False]


OPENS = "data.chat_template_kwargs.enable_thinking=true"
REPLIES = {"A": r"add</think>\boxed{7}", "B": r"maybe \boxed{7}, but", "C": r"<think>add</think>\boxed{7}"}


@pytest.fixture
def thinker(runner, monkeypatch):
    """Settings for a model whose tags are special tokens. Sampling is scripted: each prompt's letter picks a reply."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tiny.network("llama", vocab_size=len(tokenizer)).save_pretrained(runner.path / "thinker")
    tokenizer.save_pretrained(runner.path / "thinker")

    def reply(request):
        letter = [each for each in tokenizer.decode(request.prompt_ids) if each in REPLIES][-1]
        ids = [*tokenizer.encode(REPLIES[letter], add_special_tokens=False), tiny.EOS]
        return Completion(ids, [-1.0] * len(ids), "eos")

    def step(self, advance):
        requests, self._rows, self._waiting = self._rows, {}, []
        return [(request, [reply(request) for _ in request.seeds]) for request in requests]

    monkeypatch.setattr(HFGenerator, "step", step)

    def settings(*prompts):
        data = write_jsonl(runner.path / "thoughts.jsonl", [{"prompt": each, "answer": 7} for each in prompts])
        return [f"model.path={runner.path}/thinker", f"data.train={data}", "generator.max_new_tokens=99"]

    settings.encode = tokenizer.encode
    return settings


def outputs(run, *columns):
    return [tuple(line.get(column) for column in columns) for line in read_jsonl(run.path / "outputs.jsonl")]


def test_tags_that_are_special_tokens_reach_the_reward_and_the_samples(runner, thinker):
    think = ["reward=format", "reward.format.style=think", "generator.max_gap=null"]
    run = runner.train(*thinker("C"), *think, "train.steps=1", "train.batch_size=1")
    assert {(sample["completion"], sample["reward"]) for sample in run.samples()} == {(REPLIES["C"], 1)}


def test_unclosed_reasoning_earns_nothing_when_it_is_generated_and_when_it_is_scored(runner, thinker):
    reward, columns = "reward=[math,format]", ("reward/math", "reward/format")
    run = runner.train("algorithm=generate", *thinker("A", "B"), OPENS, reward)
    assert outputs(run, *columns, "reasoning_opened_by") == [(1, 1, "<think>"), (0, 0, "<think>")]
    again = runner.train("algorithm=score", f"data.train={run.path}/outputs.jsonl", reward, name="again")
    assert outputs(again, *columns) == [(1, 1), (0, 0)]
    assert "1 completions have no answer, because the prompt opens <think>" in runner.err


def test_a_prompt_of_token_ids_may_open_the_reasoning(runner, thinker):
    prompts = [thinker.encode(f"<|user|>B</s><|assistant|>{end}") for end in ("<think>", "<think></think>")]
    assert outputs(runner.train("algorithm=generate", *thinker(*prompts), "reward=format"), "reward") == [(0,), (1,)]


def test_steps_are_labelled_by_the_answer_after_the_reasoning(runner, thinker):
    settings = thinker()
    rows = [{"prompt": letter, "completions": [r"\boxed{7}?", "so"]} for letter in "AB"]
    write_jsonl(runner.path / "thoughts.jsonl", rows)
    run = runner.train("algorithm=label_steps", *settings, OPENS, "reward=format")
    assert outputs(run, "labels") == [([True, False],), ([False, False],)]
    assert "begin them with </think>" in runner.err


NOTING = """
import json
from rlhf.agent import *

def note(*seen):
    print(json.dumps(seen), file=open("seen.jsonl", "a"))

class Game(Environment):
    def reset(self, task):
        self.observations = iter(["A", Verbatim("<|assistant|>B"), "B", "end"])
    def step(self, action, completion_reasoning, completion_answer):
        note(action, completion_reasoning, completion_answer)
        return Step(next(self.observations))

class Plain(Environment):
    def step(self, action, **others):
        note(action, others)
        return Step(done=True)

class Agent(AgentInstanceBase):
    async def step(self, states, completion_answer, **others):
        note(completion_answer, others)
        return {"rewards": 0, "done": True, "environment_feedback": ""}
"""


def played(runner, name, *settings):
    (runner.path / "game.py").write_text(NOTING)
    game = ["environment=custom", f"environment.path={runner.path}/game.py:{name}"]
    run = runner.train("algorithm=generate", *settings, OPENS, *game, "reward=format", name=name)
    return outputs(run, "reward"), read_jsonl(runner.path / "seen.jsonl")


@pytest.mark.parametrize(("turns", "reward"), [(3, 1), (4, 0)])
def test_each_turn_of_an_episode_is_split_by_what_came_just_before_it(runner, thinker, turns, reward):
    a, b = REPLIES["A"], REPLIES["B"]
    expected = [[b, b, ""], [a, "add", r"\boxed{7}"], [b, "", b], [b, b, ""]][:turns]
    assert played(runner, "Game", *thinker("B"), f"environment.max_turns={turns}") == ([(reward,)], expected)


def test_an_environment_gets_only_the_parts_that_it_names(runner, thinker):
    played(runner, "Plain", *thinker("A"))
    assert played(runner, "Agent", *thinker("A"))[1] == [[REPLIES["A"], {}], [r"\boxed{7}", {}]]
