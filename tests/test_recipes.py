import pytest
from transformers import AutoModelForSequenceClassification

from rlhf.config.groups import Groups
from rlhf.config.recipes import named_recipes
from support import tiny
from support.engines import QUICK
from support.processes import Launch
from support.settings import job


@pytest.mark.ranks
@pytest.mark.parametrize("name", named_recipes(Groups()))
def test_each_runs_with_tiny_models_on_this_machine(runner, model_folder, name):
    settings = [f"recipe={name}", f"output_dir={runner.path}/run", f"model.path={model_folder}", "cluster=local"]
    settings += ["generator=hf", "generator.max_new_tokens=8", "train.batch_size=4", "train.steps=2"]
    settings += [f"data.train={runner.data}", "data.subset=null"]
    if "model" in (recipe := job(f"recipe={name}")).reward:
        config = tiny.network("llama", id2label={0: recipe.reward["model"].label or "score"}).config
        AutoModelForSequenceClassification.from_config(config).save_pretrained(runner.path / "scorer")
        tiny.tokenizer().save_pretrained(runner.path / "scorer")
        settings += [f"reward.model.path={runner.path}/scorer"]
    runner.launches.append(launch := Launch(settings, runner.path, QUICK))
    assert launch.wait() == 0, launch.err
    assert [line["step"] for line in runner.folder().steps()] == [1, 2]
    assert ("staleness" in runner.folder().steps()[0]) == name.endswith("async")


def test_the_large_recipes_fill_their_nodes():
    assert [job(f"recipe={name}").processes for name in ("qwen32b_dapo_async", "llama70b_ppo")] == [16, 64]
