import pytest

from support import oracle, tiny
from support.runs import read_jsonl, write_jsonl

DIGITS = "def score(completions): return [sum(map(str.isdigit, text)) for text in completions]"


def outputs(run):
    return read_jsonl(run.path / "outputs.jsonl")


def generating(*settings):
    return ["algorithm=generate", *settings]


def scoring(data, *settings):
    return ["algorithm=score", "model.path=no/such-model", f"data.train={data}", *settings]


def test_greedy_completions_are_the_models_own_in_input_order(runner):
    rows = [
        {"prompt": "Hello", "completion": "mine", "reward": 1},
        {"prompt": "x" * 300},
        {"prompt": [{"role": "user", "content": "A"}]},
    ]
    data = write_jsonl(runner.path / "rows.jsonl", rows)
    settings = [f"data.train={data}", "generator.top_k=1", "train.batch_size=2"]
    arguments = [each for each in runner.arguments(*generating(*settings)) if not each.startswith("reward")]
    assert runner.main(arguments) == 0
    assert "1 rows are longer than 250 tokens" in runner.err
    lines, network, tokenizer = outputs(runner.folder()), tiny.network("llama"), tiny.tokenizer()
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in rows]
    assert (lines[0]["input/completion"], lines[1]["completion"]) == ("mine", None)
    for line, text in [(lines[0], "Hello"), (lines[2], "A")]:
        prompt, drawn = tokenizer.encode(f"<|user|>{text}</s><|assistant|>"), []
        while len(drawn) < 6 and tiny.EOS not in drawn:
            drawn.append(int(oracle.distributions(network, prompt, [*drawn, 0])[-1].argmax()))
        assert line["completion"] == tokenizer.decode(drawn, skip_special_tokens=True)
        assert "reward" not in line


def test_best_of_n_keeps_the_first_of_the_best(runner):
    runner.set_reward(DIGITS)
    every = outputs(runner.train(*generating("algorithm.group_size=4")))
    best = outputs(runner.train(*generating("algorithm.group_size=4", "algorithm.keep=best"), name="best"))
    assert [line["answer"] for line in every] == [n // 4 for n in range(40)]
    assert all(line["reward"] == sum(map(str.isdigit, line["completion"])) for line in every)
    assert best == [max(every[at : at + 4], key=lambda line: line["reward"]) for at in range(0, 40, 4)]
    assert best != every[::4]


def test_a_broken_run_goes_on_where_it_stopped(runner):
    whole = runner.train(*generating(), name="whole")
    runner.set_reward(runner.reward.read_text().replace("**_):", "answer):\n    assert 9 not in answer"))
    assert "AssertionError" in runner.error(*generating())
    assert outputs(runner.folder()) == outputs(whole)[:8]
    with (runner.folder().path / "outputs.jsonl").open("a") as file:
        file.write('{"prompt": "a line that a crash left"}\n{"pro')
    assert "seed: 0 -> 1" in runner.error(*generating("seed=1"))
    assert "holds the outputs" in runner.error()
    runner.set_reward(runner.reward.read_text().replace("9 not in", "min(answer) > 7 and"))
    run = runner.train(*generating("train.batch_size=1"))
    assert outputs(run) == outputs(whole)
    assert [(line["step"], line["rows"]) for line in run.lines()] == [(1, 4), (2, 4), (3, 1), (4, 1)]
    assert outputs(runner.train(*generating())) == outputs(whole)
    assert "Loaded" not in runner.err


@pytest.mark.ranks
def test_several_processes_write_the_same(runner):
    settings = generating("algorithm.group_size=2")
    generated = runner.launch(*settings, "cluster.processes=3")
    assert outputs(generated) == outputs(runner.train(*settings, name="one"))
    again = runner.launch(*scoring(generated.path / "outputs.jsonl"), "cluster.processes=2", name="again")
    assert [line["reward"] for line in outputs(again)] == [line["reward"] for line in outputs(generated)]


def test_scoring_needs_no_model(runner):
    rows = [
        {"prompt": "1 + 1?", "completion": "It is 2.", "answer": "2"},
        {"prompt": "2 + 2?", "completion": None, "answer": "4"},
        {
            "prompt": [{"role": "user", "content": "?"}],
            "completion": [{"role": "assistant", "content": "5"}],
            "answer": 6,
        },
    ]
    lines = outputs(runner.train(*scoring(write_jsonl(runner.path / "rows.jsonl", rows), "reward=math")))
    assert [{name: line[name] for name in rows[0]} for line in lines] == rows
    assert [(line["reward"], line.get("reward/answer")) for line in lines] == [(1, "2"), (None, None), (0, "5")]
    assert "1 of 3 rows have no completion" in runner.err


def test_a_reward_that_counts_tokens_needs_the_tokenizer(runner, model_folder):
    rows = [{"prompt": "?", "response": "xy"}, {"prompt": "?", "response": "xy", "finished": False}]
    settings = scoring(write_jsonl(runner.path / "rows.jsonl", rows), "reward=output_length")
    assert "algorithm.tokenize=true" in runner.error(*settings)
    runner.set_reward("def score(completions, **rest): return list(map(len, rest['completion_ids']))")
    assert "KeyError: 'completion_ids'" in runner.error(*settings[:-1], name="function")
    run = runner.train(*settings, "algorithm.tokenize=true", f"model.path={model_folder}")
    assert [line["reward"] for line in outputs(run)] == [3 / 6, 2 / 6]


def test_mistakes_are_named_and_nothing_is_overwritten(runner):
    assert "data.columns.completion=NAME" in runner.error(*scoring(runner.data))
    odd = write_jsonl(runner.path / "odd.jsonl", [{"prompt": "?", "completion": "!", "finished": "no!"}])
    parts = write_jsonl(runner.path / "parts.jsonl", [{"prompt": "?", "completion": [{}]}])
    assert "must be text" in runner.error(*scoring(parts))
    assert "must be true, false or null" in runner.error(*scoring(odd))
    assert "needs a reward" in runner.error(*generating("algorithm.keep=best", "reward=[]"))
    assert "depend on its batch" in runner.error(*generating("reward.function.normalize=true"))
    runner.train("train.steps=1")
    assert "holds a training run" in runner.error(*generating())
    (runner.path / "mine").mkdir()
    write_jsonl(runner.path / "mine/outputs.jsonl", [{"mine": 1}])
    assert "would be overwritten" in runner.error(*generating(), name="mine")
    assert outputs(runner.folder("mine")) == [{"mine": 1}]
