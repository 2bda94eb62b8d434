"""`logger=mlflow`, with the real package and a database of its own."""

import os

import pytest

from support.runs import read_jsonl

pytestmark = pytest.mark.monitoring


@pytest.fixture
def client(runner, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runner.path}/tracking.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    return MlflowClient()


def runs_in(client, experiment="rlhf"):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_a_resumed_run_is_one_run_with_every_metric_and_no_secret(runner, client):
    given = ["logger=mlflow", f"data.eval={runner.data}", "eval.samples=2"]
    given += ["reward.function.kwargs.api_key=sk-01234"]
    runner.train(*given, "train.steps=1")
    run = runner.train(*given, "train.steps=3")
    assert "failed" not in runner.err
    (found,) = runs_in(client)
    assert (found.info.run_name, found.info.status) == ("run", "FINISHED")
    lines = read_jsonl(run.path / "metrics.jsonl")
    assert "eval/pass_at_2" in found.data.metrics
    for name in {name for line in lines for name in line} - {"step"}:
        history = client.get_metric_history(found.info.run_id, name.replace("@", "_at_"))
        expected = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
        assert sorted((each.step, each.value) for each in history) == expected
    assert (found.data.params["train.steps"], found.data.tags["resumed.train.steps"]) == ("1", "3")
    assert found.data.params["reward.function.kwargs.api_key"] == "[hidden]"


def test_a_failed_run_is_marked_and_a_fresh_start_is_a_new_run(runner, client):
    given = ["logger=mlflow", "logger.mlflow.experiment=mine", "logger.mlflow.name=try"]
    runner.set_reward("def score(completions, **_):\n    return 1 / 0\n")
    runner.error(*given)
    runner.set_reward("def score(completions, **_):\n    return list(map(len, completions))\n")
    runner.launch(*given, "cluster.processes=2", f"logger.mlflow.tracking_uri={client.tracking_uri}")
    assert sorted((each.info.run_name, each.info.status) for each in runs_in(client, "mine")) == [
        ("try", "FAILED"),
        ("try", "FINISHED"),
    ]


def test_a_store_that_fails_stops_no_training_and_usage_is_not_reported(runner, client, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    run = runner.train("logger=mlflow", "logger.mlflow.tracking_uri=nonsense://here")
    assert "logger.mlflow failed" in runner.err
    assert len(run.steps()) == 2
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_runs_that_start_together_share_a_new_database(runner, client):
    from mlflow import MlflowClient

    uri = f"sqlite:///{runner.path}/new.db"
    launches = [runner.start("logger=mlflow", f"logger.mlflow.tracking_uri={uri}", name=name) for name in "ab"]
    assert [launch.wait() for launch in launches] == [0, 0]
    found = runs_in(MlflowClient(uri))
    assert sorted((each.info.run_name, "loss" in each.data.metrics) for each in found) == [("a", True), ("b", True)]
