import pytest
from transformers import AutoModelForSequenceClassification

from rlhf.config.command_line import plan
from rlhf.config.groups import Groups
from rlhf.config.recipes import named_recipes
from rlhf.config.validation import validate
from support import tiny, vision
from support.engines import QUICK
from support.processes import Launch
from support.runs import write_jsonl
from support.settings import job

WALK = ["reviews_sft", "reviews_reward_model", "reviews_ppo"]
REPLY = {"completion": "1 2"}
PAIR = {"chosen": "1 2", "rejected": "No"}
ROWS = {
    **dict.fromkeys(("sft", "distill"), REPLY),
    **dict.fromkeys(("dpo", "ipo", "simpo", "orpo", "reward_model"), PAIR),
    **dict.fromkeys(("kto", "classifier"), REPLY | {"label": True}),
    "pretrain": {"text": "1 2"},
    "prm": {"completions": ["1", "3"], "labels": [True, False]},
}


@pytest.mark.ranks
@pytest.mark.parametrize("name", [name for name in named_recipes(Groups()) if name not in WALK])
def test_each_runs_with_tiny_models_on_this_machine(runner, model_folder, name):
    (composition,) = plan([f"recipe={name}", "data.train=rows.jsonl"])
    algorithm, recipe = composition.choices["algorithm"], validate(composition)
    write_jsonl(runner.data, [{"prompt": f"Count to {n}", **ROWS.get(algorithm, {"answer": n})} for n in range(10)])
    if name == "calculator_agent":  # its prompt is long in single characters
        model_folder = tiny.save("llama", runner.path / "start", max_position_embeddings=1024)
    if name == "counting":
        model_folder = vision.save("smolvlm", runner.path / "start")
    settings = [f"recipe={name}", f"output_dir={runner.path}/run", f"model.path={model_folder}", "cluster=local"]
    settings += ["generator=hf", "generator.max_new_tokens=8", "train.batch_size=4", "train.steps=2"]
    settings += [f"data.train={runner.data}", "data.subset=null", "data.holdout=null"]
    if name == "reversal":  # its reward takes lists of words
        write_jsonl(runner.data, [{"prompt": f"Reverse 1 {n}", "label": f"{n} 1"} for n in range(10)])
    if name in ("counting", "reversal"):
        settings += ["data.eval_rows=4"]
    if algorithm == "distill":
        settings += [f"algorithm.teacher.path={model_folder}"]
    if recipe.strategy.chosen(recipe.processes).ranks_per_sequence > 1:
        settings += ["cluster.processes=2", "strategy.context_parallel=2"]
    if "model" in recipe.reward:
        config = tiny.network("llama", id2label={0: recipe.reward["model"].label or "score"}).config
        AutoModelForSequenceClassification.from_config(config).save_pretrained(runner.path / "scorer")
        tiny.tokenizer().save_pretrained(runner.path / "scorer")
        settings += [f"reward.model.path={runner.path}/scorer"]
    runner.launches.append(launch := Launch(settings, runner.path, QUICK))
    assert launch.wait() == 0, launch.err
    assert [line["step"] for line in runner.folder().steps()] == [1, 2]
    assert ("staleness" in runner.folder().steps()[0]) == name.endswith("async")


def test_each_stage_of_the_walk_takes_the_last_ones_model(runner, model_folder):
    for name in WALK:
        start = [f"model.path={model_folder}"] if name == WALK[0] else []
        assert runner.main([f"recipe={name}", "train.steps=2", "data.eval_rows=4", *start]) == 0, runner.err
    assert "The critic's head starts from the reward model's" in runner.err
    assert len({sample["reward"] for sample in runner.folder("outputs/reviews_ppo").samples()}) > 1


def test_the_large_recipes_fill_their_nodes():
    assert [job(f"recipe={name}").processes for name in ("qwen32b_dapo_async", "llama70b_ppo")] == [16, 64]
