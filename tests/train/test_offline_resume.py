import pytest

from rlhf.data.offline_source import ExampleSource
from support.layouts import layouts

CACHED = "algorithm.reference.cache=true"


@pytest.mark.parametrize("settings", ["sft", "kto", f"dpo {CACHED}", "reward_model", "prm model.lora.rank=2"])
def test_a_run_that_breaks_off_after_a_short_batch_goes_on_as_if_unbroken(runner, monkeypatch, settings):
    settings, collect = [*settings.split(), "optimizer.schedule=linear", "train.steps=5"], ExampleSource.collect
    unbroken = runner.learn(*settings, name="unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(
            ExampleSource, "collect", lambda own, step_info: collect(own, step_info) if step_info.done < 3 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            runner.learn(*settings)
    assert runner.folder().checkpoints() == ["step-3"]
    run = runner.learn(*settings)
    assert "Computing the reference" not in runner.err
    run.assert_same_run(unbroken)
    assert (run.path / "model/config.json").read_text() == (unbroken.path / "model/config.json").read_text()


@layouts("single", "fsdp", "zero3")
def test_a_damaged_cache_is_made_again_from_the_first_weights(runner, layout):
    train = runner.train if layout == ["strategy=single"] else runner.launch
    settings = ["dpo", CACHED, "data.eval=null"]
    (cache,) = runner.learn(*settings, "train.steps=2").path.glob("reference-*")
    cache.write_bytes(cache.read_bytes()[:150])
    run = runner.learn(*settings, *layout, train=train)
    assert "Computing the reference" in runner.err
    run.assert_close_run(runner.learn("dpo", "data.eval=null", name="uncached"))


def test_the_cache_follows_a_batch_size_that_is_allowed_to_change(runner):
    def changed(*settings, name):
        runner.learn("kto", *settings, "train.steps=1", name=name)
        return runner.learn("kto", *settings, "train.batch_size=3", "checkpoint.allow_changes=true", name=name)

    changed(CACHED, name="cached").assert_close_run(changed(name="uncached"))
