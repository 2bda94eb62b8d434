"""LoRA, other models, resuming and the export in runs with images, against plain transformers and peft."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from rlhf import export
from support import oracle, tiny, vision
from support.model_files import tensors
from support.replay import ADAM
from support.runs import write_jsonl

REPLIES = [row | {"completion": f"It is {n}" + "!" * n} for n, row in enumerate(vision.PROMPTS)]
SFT = ["algorithm=sft", *ADAM, f"train.batch_size={len(REPLIES)}", "model.gradient_checkpointing=false"]
LORA, TOWER = "model.lora.rank=2", "model.freeze_vision=false"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: vision.save(family, tmp_path_factory.mktemp(family)) for family in vision.FAMILIES}


@pytest.fixture
def on(runner, folders):
    """Gives the settings of a family's model and of some rows."""
    vision.write_pictures(runner.path)
    return lambda family, rows=REPLIES: [
        f"model.path={folders[family]}",
        f"data.train={write_jsonl(runner.path / 'pictures.jsonl', rows)}",
    ]


def is_of_tower(name):
    return any(word in name for word in ("visual", "vision", "connector", "projector"))


def sft_loss(network, processor):
    logprobs = []
    for row in REPLIES:
        inputs = vision.inputs(processor, row["prompt"], [vision.picture(int(name[0])) for name in row["images"]])
        reply = [*processor.tokenizer.encode(row["completion"], add_special_tokens=False), tiny.EOS]
        logprobs.append(vision.logprobs(network, inputs, reply))
    return -torch.cat(logprobs).mean()


def assert_exports_what_it_trained(runner, settings, start, trains_tower):
    """One more step logs the loss that plain transformers gives the export. Returns the run after that step."""
    folder = runner.train(*settings).path / "model"
    network, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    before, after = tensors(start), tensors(folder)
    assert before.keys() == after.keys()
    assert any(not after[name].equal(before[name]) for name in filter(is_of_tower, before)) == trains_tower
    loss = sft_loss(network, vision.processor(folder)).item()
    run = runner.train(*settings, "train.steps=3")
    assert run.steps()[2]["loss"] == pytest.approx(loss, rel=1e-5)
    return run


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("smolvlm", ["+model.processor_kwargs.do_image_splitting=false"]),
        ("qwen3_vl", [TOWER, "+model.processor_kwargs.size={shortest_edge:64,longest_edge:256}"]),
        ("qwen3_5", [TOWER]),
        ("gemma3", [TOWER]),
        ("smolvlm", [LORA, TOWER, "model.lora.quantize=true"]),
    ],
)
def test_the_export_is_the_trained_model_with_the_processor_of_the_training(runner, folders, on, family, more):
    template = runner.path / "template.jinja"
    template.write_text("Hello. " + vision.processor(folders[family]).chat_template)
    settings = [*SFT, *on(family), *more, f"data.chat_template={template}"]
    run = assert_exports_what_it_trained(runner, settings, folders[family], TOWER in more)
    assert export.main([str(run.path / "checkpoints/step-3"), str(runner.path / "again")]) == 0
    torch.testing.assert_close(tensors(runner.path / "again"), run.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("smolvlm", [TOWER]),
        ("qwen3_vl", [TOWER]),
        ("qwen3_5", []),
        ("gemma3", [TOWER, "model.lora.modules_to_save=[multi_modal_projector]"]),
    ],
)
def test_an_adapter_loads_with_peft_and_has_its_gradient(runner, folders, on, family, more):
    # Adam's first moment is then the last gradient.
    settings = [*SFT, *on(family), LORA, *more, "optimizer.betas=[0,0.999]", "optimizer.max_grad_norm=null"]
    run = assert_exports_what_it_trained(runner, settings, folders[family], TOWER in more)
    adapted = PeftModel.from_pretrained(vision.network(folders[family]), run.path / "adapter", is_trainable=True)
    sft_loss(adapted.eval(), vision.processor(folders[family])).backward()
    expected = {name: each.grad for name, each in adapted.base_model.model.named_parameters() if each.requires_grad}
    state = runner.train(*settings, "train.steps=4").state()
    assert {f"exp_avg/network.{name}" for name in expected} == {key for key in state if key.startswith("exp_avg/")}
    assert any(map(is_of_tower, expected)) == (TOWER in more)
    for names in filter(None, [[name for name in expected if is_of_tower(name) == each] for each in (False, True)]):
        ours = torch.cat([state[f"exp_avg/network.{name}"].flatten() for name in names])
        assert oracle.relative_error(ours, torch.cat([expected[name].flatten() for name in names])) < 1e-4


@pytest.mark.parametrize("has_images", [False, True])
def test_an_adapter_is_a_start_for_the_class_that_it_was_trained_on(runner, on, has_images):
    def data(with_images):
        return on("qwen3_5")[1] if with_images else f"data.train={runner.rows('sft')}"

    settings = [*SFT, "train.steps=1", data(has_images)]
    first = runner.train(*settings, on("qwen3_5")[0], LORA, TOWER, name="first").path
    merged = runner.train(*settings, f"model.path={first}/model", name="merged")
    found = runner.train(*settings, f"model.path={first}/adapter").weights()
    torch.testing.assert_close(found, merged.weights())
    message = runner.error(*settings, f"model.path={first}/adapter", data(not has_images), name="other")
    assert f"was trained {'with' if has_images else 'without'} the vision tower" in message


def test_the_reference_of_an_adapter_is_the_start_and_its_tower_too(runner, folders, on):
    settings = [*ADAM, *on("smolvlm", vision.PROMPTS), LORA, TOWER, "algorithm.kl.coef=0.3"]
    settings += ["model.lora.modules_to_save=[connector]"]
    apart = runner.train(*settings, f"algorithm.reference.path={folders['smolvlm']}", name="apart")
    assert apart.steps()[1]["kl"] > 1e-3
    runner.train(*settings).assert_close_run(apart)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["model.lora.target_modules=[up_proj,fc1]"], "fc1 is a part of the vision tower, which is frozen"),
        (["model.lora.modules_to_save=[connector]"], "connector is a part of the vision tower, which is frozen"),
        (["model.lora.target_modules=[up_proj]", TOWER], "names no layer of the vision tower"),
    ],
)
def test_lora_settings_that_contradict_freeze_vision_are_refused(runner, on, more, message):
    assert message in runner.error(*SFT, *on("smolvlm"), LORA, *more)


def test_a_frozen_tower_is_spared_by_names_that_the_decoder_has_too(runner, on):
    names = ["model.lora.target_modules=[q_proj]", "model.lora.modules_to_save=[k_proj]"]
    assert not any(map(is_of_tower, runner.train(*SFT, *on("smolvlm"), LORA, *names).state()))


@pytest.mark.parametrize("more", [[], [TOWER]], ids=["frozen", "trained"])
def test_ppo_resumes_to_the_bit(runner, on, more):
    settings = ["algorithm=ppo", *on("qwen3_vl", vision.PROMPTS), *more, "model.gradient_checkpointing=false"]
    settings += ["algorithm.update_epochs=1", f"algorithm.critic.shared={not more}"]
    runner.train(*settings, "train.steps=1")
    resumed = runner.train(*settings)
    assert "Resuming after step 1" in runner.err
    resumed.assert_same_run(runner.train(*settings, name="unbroken"))


def test_a_teacher_sees_the_images_through_its_own_tower(runner, folders, on):
    teacher = vision.save("gemma3", runner.path / "teacher", seed=1)
    settings = [*SFT[1:], *on("gemma3"), "algorithm=distill", "algorithm.teacher_coef=1", "train.steps=1"]
    loss = runner.train(*settings, f"algorithm.teacher.path={teacher}").steps()[0]["loss"]
    logits, processor = [], vision.processor(teacher)
    for network in map(vision.network, (folders["gemma3"], teacher)):
        logits.append(own := [])
        network.register_forward_hook(lambda _, __, output, to=own: to.append(output.logits[0]))
        sft_loss(network, processor)
    lengths = [len(processor.tokenizer.encode(row["completion"], add_special_tokens=False)) + 1 for row in REPLIES]
    student, taught = (torch.cat([x[-n - 1 : -1] for x, n in zip(each, lengths, strict=True)]) for each in logits)
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(student, taught.softmax(-1)).item(), rel=1e-5)


def test_a_reference_that_cannot_see_is_refused(runner, on, model_folder):
    settings = [*on("smolvlm", vision.PROMPTS), "algorithm.kl.coef=0.1", f"algorithm.reference.path={model_folder}"]
    assert f"algorithm.reference.path: {model_folder} can't be shown images" in runner.error(*settings)


def test_a_model_without_a_class_for_text_alone_trains_on_text(runner, folders):
    run = runner.train(f"model.path={folders['qwen3_vl']}")
    assert run.steps()[1]["sampler_gap"] < 1e-5
    before, after = tensors(folders["qwen3_vl"]), run.weights()
    assert {name for name in after if after[name].equal(before[name])} == set(filter(is_of_tower, before))
    assert vision.processor(run.path / "model").chat_template == vision.processor(folders["qwen3_vl"]).chat_template
