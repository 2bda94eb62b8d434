"""`hub.repo`, with the Hub's real client and a local server in the Hub's place."""

import re

import pytest
from huggingface_hub import ModelCard

from support import tiny
from support.hub import Hub

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    hub = Hub(tmp_path_factory.mktemp("hub"))
    yield hub
    hub.stop()


@pytest.fixture
def hub(server, model_folder):
    server.reset()
    server.push("us/start", model_folder)
    return server


def test_the_model_is_pushed_with_a_card_whose_recipe_trains_it_again(hub, runner):
    given = ["model.path=us/start", "hub.repo=tuned", f"data.eval={runner.data}", "cluster.processes=2"]
    assert hub.run(runner.arguments(*given), runner.path) == 0, hub.err
    run, pushed = runner.folder(), dict(hub.files("us/tuned"))
    card = ModelCard(pushed.pop("README.md").decode())
    assert pushed == {file.name: file.read_bytes() for file in (run.path / "model").iterdir()}
    assert [each.get("private") or each["visibility"] == "private" for each in hub.created] == [True, True]
    assert card.data.base_model == "us/start"
    first, last = (line["eval/reward"] for line in run.lines() if "eval/reward" in line)
    assert f"| `eval/reward` | {first:.4g} | {last:.4g} |" in card.text

    (runner.path / "recipe.yaml").write_text(re.search("```yaml\n(.*)```", card.text, re.DOTALL)[1])
    assert hub.run(["recipe=recipe.yaml", "output_dir=again", "cluster.processes=2"], runner.path) == 0, hub.err
    runner.folder("again").assert_same_run(run)
    assert len(hub.created) == 2


def test_earlier_weights_go_other_files_stay_and_the_card_has_no_secret(hub, runner):
    tiny.network("llama").save_pretrained(old := runner.path / "old", max_shard_size="40KB")
    (old / "LICENSE").write_text("mine")
    (old / "pytorch_model.bin").write_text("older")
    hub.push("us/tuned", old)
    given = ["reward.function.kwargs.api_key=sk-01234", "reward.function.kwargs.note='``` x'"]
    assert hub.run(runner.arguments("hub.repo=us/tuned", *given), runner.path) == 0, hub.err
    files = hub.files("us/tuned")
    assert [name for name in files if "model" in name] == ["model.safetensors"]
    assert files["LICENSE"] == b"mine"
    card = ModelCard(files["README.md"].decode())
    assert "sk-0123" not in card.content
    assert "````yaml" in card.text
    assert card.data.base_model is None


def test_a_repository_that_cannot_be_written_is_refused_before_training(hub, runner):
    hub.fault = lambda path: 403 if "auth-check" in path else None
    assert hub.run(runner.arguments("hub.repo=us/tuned"), runner.path) == 1
    assert "hub.repo: can't write to us/tuned" in hub.err
    assert "hf auth login" in hub.err
    assert not runner.folder().path.exists()


def test_an_outage_stops_no_training_and_the_same_command_pushes_that_very_step(hub, runner):
    (runner.path / "stop.py").write_text(
        "class Stop:\n    def on_step(self, step, metrics):\n        return step == 2\n"
    )
    given = runner.arguments("hub.repo=us/tuned", "callbacks=[stop.py:Stop]", "train.steps=5")
    hub.fault = lambda _: 503
    assert hub.run(given, runner.path) == 1
    assert "the model is safe in" in hub.err
    assert "HTTP 503" in hub.err
    hub.fault = lambda _: None
    assert hub.run(given, runner.path) == 0, hub.err
    assert hub.files("us/tuned")["step.txt"] == b"2"


def test_a_dry_run_checks_the_login_and_makes_no_repository(hub, runner):
    given = runner.arguments("hub.repo=us/tuned", "dry_run=true")
    assert hub.run(given, runner.path) == 1
    assert "hf auth login" in hub.err
    assert hub.run(given, runner.path, before="import os; os.environ['HF_TOKEN'] = 'mine'") == 0, hub.err
    assert hub.created == []


def test_a_repository_that_makes_no_sense_is_refused(runner):
    assert "hub.repo" in runner.error("hub.repo=https://example.org/us/tuned")
    assert "hub.repo would go unused" in runner.error("algorithm=generate", "hub.repo=us/tuned")
    assert "would replace the model" in runner.error("model.path=us/start", "hub.repo=us/start")
    assert "2 jobs would push" in runner.error("-m", "seed=0,1", "hub.repo=us/tuned")
