"""Training and sampling with images, against plain transformers."""

import PIL.Image
import pytest
import torch

from rlhf.models import image_layout
from rlhf.models import vision as our_vision
from support import oracle, tiny, vision
from support.runs import write_jsonl

# With these, a step moves no weight, and Adam's first moment is the gradient.
GRADIENT = ["optimizer.lr=1e-12", "optimizer.betas=[0,0.999]", "optimizer.max_grad_norm=null", "train.steps=1"]
WHOLE_BATCH = f"train.batch_size={len(vision.PROMPTS)}"
REPLIES = [row | {"completion": f"It is {n}" + "!" * n} for n, row in enumerate(vision.PROMPTS)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: vision.save(family, tmp_path_factory.mktemp(family)) for family in vision.FAMILIES}


@pytest.fixture
def data(runner):
    vision.write_pictures(runner.path)
    return lambda rows: f"data.train={write_jsonl(runner.path / 'pictures.jsonl', rows)}"


@pytest.fixture
def encodings(monkeypatch):
    """The paths of the data's images, once for each time that a tower has encoded one."""
    paths, encode = [], our_vision.Vision._encode

    def counted(self, network, image):
        paths.extend(filter(None, [image.path]))
        return encode(self, network, image)

    monkeypatch.setattr(our_vision.Vision, "_encode", counted)
    return paths


def prompt_inputs(folder, runner, row):
    return vision.inputs(
        vision.processor(folder), row["prompt"], [PIL.Image.open(runner.path / name) for name in row.get("images", [])]
    )


def assert_gradient(trained, network, loss, trains_tower=False):
    loss.backward()
    found = {
        name.removeprefix("exp_avg/network."): value
        for name, value in trained.state().items()
        if name.startswith("exp_avg/")
    }
    weights = dict(network.named_parameters())
    towers = {name for name in weights if any(word in name for word in ("visual", "vision", "connector", "projector"))}
    assert found.keys() == (weights.keys() if trains_tower else weights.keys() - towers)
    for names in filter(None, [found.keys() - towers, found.keys() & towers]):
        ours, theirs = (
            torch.cat([each.flatten() for each in side])
            for side in zip(*((found[name], weights[name].grad) for name in names), strict=True)
        )
        assert oracle.relative_error(ours, theirs) < 1e-4


def sft_loss(folder, runner, network):
    tokenizer = vision.processor(folder).tokenizer
    replies = ([*tokenizer.encode(row["completion"], add_special_tokens=False), tiny.EOS] for row in REPLIES)
    pairs = zip(REPLIES, replies, strict=True)
    return -torch.cat([vision.logprobs(network, prompt_inputs(folder, runner, row), ids) for row, ids in pairs]).mean()


def grpo_loss(folder, runner, network, samples):
    gains = []
    for line in samples:
        inputs = prompt_inputs(folder, runner, line)
        assert line["prompt_ids"] == inputs["input_ids"][0].tolist()
        gains.append(line["advantage"] * vision.logprobs(network, inputs, line["completion_ids"]))
    return -torch.cat(gains).mean()


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_sft_gradient_is_that_of_plain_transformers(runner, folders, data, family, trains_tower):
    settings = [f"model.path={folders[family]}", f"model.freeze_vision={not trains_tower}", data(REPLIES)]
    trained = runner.train("algorithm=sft", *settings, *GRADIENT, WHOLE_BATCH)
    assert "packed attention, fused head" in runner.err
    network = vision.network(folders[family])
    assert_gradient(trained, network, sft_loss(folders[family], runner, network), trains_tower)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_grpo_gradient_is_that_of_plain_transformers_and_each_image_is_encoded_once(
    runner, folders, data, encodings, family
):
    settings = [
        f"model.path={folders[family]}",
        data(vision.PROMPTS),
        "algorithm.kl.coef=0.1",
        "generator.max_new_tokens=12",
    ]
    trained = runner.train(*settings, *GRADIENT, WHOLE_BATCH)
    assert sorted(encodings) == [str(runner.path / f"{n}.png") for n in range(4)]
    assert trained.steps()[0]["sampler_gap"] < 1e-5
    network = vision.network(folders[family])
    assert_gradient(trained, network, grpo_loss(folders[family], runner, network, trained.samples()))


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_dpo_gradient_is_that_of_plain_transformers(runner, folders, data, family):
    pairs = [row | {"chosen": "A cat.", "rejected": f"A dog {n}."} for n, row in enumerate(vision.PROMPTS)]
    trained = runner.train(
        "algorithm=dpo", "algorithm.beta=0.5", f"model.path={folders[family]}", data(pairs), *GRADIENT, WHOLE_BATCH
    )
    network, tokenizer, losses = vision.network(folders[family]), vision.processor(folders[family]).tokenizer, []
    for row in pairs:
        inputs = prompt_inputs(folders[family], runner, row)
        chosen, rejected = (
            vision.logprobs(network, inputs, [*tokenizer.encode(row[side], add_special_tokens=False), tiny.EOS]).sum()
            for side in ("chosen", "rejected")
        )
        losses.append(-torch.nn.functional.logsigmoid(0.5 * (chosen - rejected - (chosen - rejected).detach())))
    assert_gradient(trained, network, torch.stack(losses).mean())


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_model_that_packing_gets_wrong_on_images_falls_back_and_says_so(runner, folders, data, family, monkeypatch):
    monkeypatch.setattr(image_layout, "_place_on_grid", lambda *_: None)
    monkeypatch.setattr("rlhf.models.language_model._attend_to_whole_images", lambda attend, _, *rest: attend(*rest))
    settings = [
        f"model.path={folders[family]}",
        data(vision.PROMPTS),
        "generator.max_new_tokens=24",
        "algorithm.group_size=12",
        "model.freeze_vision=false",
    ]
    trained = runner.train(*settings, *GRADIENT, WHOLE_BATCH)
    assert (
        "Using plain attention, which is slower and repeats each prompt: packed and separate sequences with images"
        in runner.err
    )
    assert trained.steps()[0]["sampler_gap"] < 1e-5
    network = vision.network(folders[family])
    placeholder = network.config.image_token_id
    assert any(placeholder in line["completion_ids"] and "images" in line for line in trained.samples())
    assert_gradient(trained, network, grpo_loss(folders[family], runner, network, trained.samples()), trains_tower=True)


def test_a_trained_tower_encodes_an_image_once_to_sample_and_once_to_train(runner, folders, data, encodings):
    runner.train(
        f"model.path={folders['smolvlm']}",
        data(vision.PROMPTS[1:3]),
        "model.freeze_vision=false",
        "train.steps=2",
        "train.batch_size=2",
        "generator.max_new_tokens=24",
    )
    assert sorted(encodings) == [str(runner.path / f"{n}.png") for n in range(2) for _ in range(4)]


def test_the_size_of_the_feature_cache_changes_no_bit(runner, folders, data, encodings):
    settings = [f"model.path={folders['qwen3_vl']}", data(vision.PROMPTS), "train.steps=3"]
    cached = runner.train(*settings, name="cached")
    assert len(encodings) == 4
    runner.train(*settings, "model.image_cache_gb=0").assert_same_run(cached)
    assert len(encodings) > 12
