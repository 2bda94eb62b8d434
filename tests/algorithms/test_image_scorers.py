"""Scorers, reward models, `generate`, `score` and `label_steps` on rows with images, against plain transformers."""

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from rlhf.models.classifier_classes import classifier_class
from support import oracle, tiny, vision
from support.runs import read_jsonl, write_jsonl

# With these, a step moves no weight, and Adam's first moment is the gradient.
GRADIENT = ["optimizer.lr=1e-12", "optimizer.betas=[0,0.999]", "optimizer.max_grad_norm=null", "train.steps=1"]
PAIRS = [row | {"chosen": "A cat.", "rejected": "A dog!"} for row in vision.PROMPTS]
REPLIES = [row | {"completion": text} for row in vision.PROMPTS for text in ("A cat.", "A dog!")]
WIDTHS = "def score(images): return [sum(each.width for each in own) for own in images]"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each family's model, with a random head for scores beside its own."""
    found = {family: vision.save(family, tmp_path_factory.mktemp(family)) for family in vision.FAMILIES}
    for file in (folder / "model.safetensors" for folder in found.values()):
        save_file(load_file(file) | {"score.weight": torch.randn(1, 32) / 4}, file, {"format": "pt"})
    return found


@pytest.fixture
def data(runner):
    vision.write_pictures(runner.path)
    return lambda rows: write_jsonl(runner.path / f"rows{len([*runner.path.glob('rows*')])}.jsonl", rows)


class PlainScorer:
    """A saved scorer, read as docs/offline.md says."""

    def __init__(self, folder, pictures):
        self.body = AutoModel.from_pretrained(folder).eval()
        self.head = {k: v.requires_grad_() for k, v in load_file(folder / "model.safetensors").items() if "score" in k}
        self.processor, self._pictures = vision.processor(folder), pictures

    def inputs(self, row, reply, ending=(tiny.EOS,)):
        pictures = [PIL.Image.open(self._pictures / name) for name in row.get("images", [])]
        inputs = vision.inputs(self.processor, row["prompt"], pictures)
        added = torch.tensor([[*self.processor.tokenizer.encode(reply, add_special_tokens=False), *ending]])
        del inputs["attention_mask"]
        for name in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.cat([inputs[name], added * (name == "input_ids")], 1)
        return inputs

    def __call__(self, *arguments):
        state = self.body(**self.inputs(*arguments), use_cache=False).last_hidden_state[0, -1]
        return F.linear(state, self.head["score.weight"], self.head.get("score.bias"))[-1]


def outputs(runner, algorithm, rows, *settings):
    name = f"out{len([*runner.path.glob('out*')])}"
    return runner.train(f"algorithm={algorithm}", f"data.train={rows}", *settings, name=name).path / "outputs.jsonl"


def rewards(runner, rows, folder, *settings):
    lines = read_jsonl(outputs(runner, "score", rows, "reward=model", f"reward.model.path={folder}", *settings))
    return [line["reward"] for line in lines]


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_reward_models_gradient_is_that_of_plain_transformers(runner, folders, data, family):
    given = [f"model.path={folders[family]}", f"data.train={data(PAIRS)}", "model.freeze_vision=false"]
    state = runner.train("algorithm=reward_model", *given, *GRADIENT, "train.batch_size=6").state()
    plain = PlainScorer(folders[family], runner.path)
    torch.stack(
        [-F.logsigmoid(plain(row, row["chosen"]) - plain(row, row["rejected"])) for row in PAIRS]
    ).mean().backward()
    assert oracle.relative_error(state["exp_avg/value_head.weight"], plain.head["score.weight"].grad) < 1e-4
    for is_text in (True, False):
        part = {k: v for k, v in plain.body.named_parameters() if k.startswith(("language", "text")) == is_text}
        ours = torch.cat([state[f"exp_avg/network.model.{name}"].flatten() for name in part])
        assert oracle.relative_error(ours, torch.cat([weight.grad.flatten() for weight in part.values()])) < 1e-4


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", vision.FAMILIES)
@torch.no_grad()
def test_the_export_gives_the_logged_scores_in_transformers_and_as_a_reward(runner, folders, data, family, rank):
    pairs = data(PAIRS)
    given = [f"model.path={folders[family]}", f"data.train={pairs}", f"data.eval={pairs}", f"model.lora.rank={rank}"]
    with torch.enable_grad():
        run = runner.train("algorithm=reward_model", *given, "optimizer.lr=0.01", "train.steps=1")
    plain = PlainScorer(model := run.path / "model", runner.path)
    expected = [plain(row, row["completion"]).item() for row in REPLIES]
    assert sum(expected[::2]) / 6 == pytest.approx(run.lines()[-1]["eval/chosen_score"], abs=1e-5)
    assert abs(expected[2] - expected[4]) > 1e-3  # they differ only in their image
    assert rewards(runner, data(REPLIES), model) == pytest.approx(expected, abs=1e-5)
    has_class = family in ("gemma3", "qwen3_5")
    kind = AutoModelForSequenceClassification if has_class else classifier_class(plain.body.config, False)
    network, report = kind.from_pretrained(model, output_loading_info=True)
    assert not any(report.values()), report
    if rank:
        from peft import PeftModel

        network = PeftModel.from_pretrained(
            kind.from_pretrained(folders[family], config=network.config), run.path / "adapter"
        )
    assert network(**plain.inputs(REPLIES[6], "A cat.")).logits.item() == pytest.approx(expected[6], abs=1e-5)


def test_a_classifier_with_another_processor_rewards_a_policy_and_encodes_an_image_once_a_group(
    runner, folders, data, monkeypatch
):
    labelled = data([row | {"label": "cat" in row["completion"]} for row in REPLIES])
    given = ["algorithm=classifier", f"model.path={folders['qwen3_vl']}", f"data.train={labelled}", "train.steps=1"]
    plain = PlainScorer(model := runner.train(*given, name="scorer").path / "model", runner.path)
    calls, tower = [], type(plain.body.visual)
    monkeypatch.setattr(tower, "forward", lambda *a, forward=tower.forward, **k: calls.append(1) or forward(*a, **k))
    policy, prompts = f"model.path={folders['smolvlm']}", f"data.train={data(vision.PROMPTS)}"
    run = runner.train(
        policy, prompts, "reward=model", f"reward.model.path={model}", "train.batch_size=6", "train.steps=1"
    )
    assert len(calls) == 4
    for line in run.samples():
        assert line["reward"] == pytest.approx(plain(line, line["completion"]).item(), abs=1e-5)
    rows, expected = data(REPLIES), [plain(row, row["completion"]).item() for row in REPLIES]
    assert rewards(runner, rows, model, policy, "algorithm.tokenize=true") == pytest.approx(expected, abs=1e-5)
    spelt = data([REPLIES[2] | {"completion": "A <|image_pad|>cat."}])
    assert rewards(runner, spelt, model) == pytest.approx(expected[2:3], abs=1e-5)
    # The limit falls within the last image, which is then left out whole.
    after = plain.inputs(REPLIES[2], "A cat.")["input_ids"][0].tolist()
    after = after[after.index(plain.body.config.vision_end_token_id) :]
    state = plain.body(input_ids=torch.tensor([after])).last_hidden_state[0, -1]
    cut = rewards(runner, data(REPLIES[2:3]), model, f"reward.model.max_tokens={len(after) + 2}")
    assert cut == pytest.approx((plain.head["score.weight"] @ state).tolist(), abs=1e-5)
    given = ["algorithm=score", "reward=model", f"reward.model.path={model}"]
    missing = data([REPLIES[2] | {"images": "none.png"}])
    assert "line 1: its image is missing" in runner.error(*given, f"data.train={missing}", name="missing")
    assert "Choose chat" in runner.error(*given, f"data.train={rows}", "reward.model.text=transcript", name="other")


def test_a_reward_model_starts_a_critic_and_reads_the_policys_own_tokens(runner, folders, data):
    policy = f"model.path={folders['smolvlm']}"
    model = runner.train("algorithm=reward_model", policy, f"data.train={data(PAIRS)}", name="scorer").path / "model"
    given = ["algorithm=ppo", f"algorithm.critic.path={model}", "reward=model", f"reward.model.path={model}"]
    run = runner.train(
        *given, "reward.model.text=transcript", policy, f"data.train={data(vision.PROMPTS[1:5])}", "train.steps=1"
    )
    assert "critic's head starts from the reward model's `score`" in runner.err
    plain = PlainScorer(model, runner.path)
    for line in run.samples():
        ending = [each for each in line["completion_ids"] if each != plain.body.config.image_token_id]
        assert line["reward"] == pytest.approx(plain(line, "", ending).item(), abs=1e-5)


def test_a_reward_model_for_text_says_once_that_it_sees_no_images(runner, folders, data):
    policy, prompts = f"model.path={folders['smolvlm']}", f"data.train={data(vision.PROMPTS[1:5])}"
    config = vision.network(folders["smolvlm"]).config.text_config
    config.num_labels = 1
    network = AutoModelForSequenceClassification.from_config(config).eval()
    network.save_pretrained(model := runner.path / "scorer")
    (tokenizer := AutoTokenizer.from_pretrained(folders["smolvlm"])).save_pretrained(model)

    def ids_of(line, text):
        if text == "transcript":
            return [each for each in line["prompt_ids"] if each != tokenizer.convert_tokens_to_ids("<image>")] + line[
                "completion_ids"
            ]
        turns = {"user": line["prompt"].replace("<image>", ""), "assistant": line["completion"]}
        return tokenizer.apply_chat_template([{"role": k, "content": v} for k, v in turns.items()])["input_ids"]

    for text in ("chat", "transcript"):
        given = ["reward=model", f"reward.model.path={model}", f"reward.model.text={text}"]
        run = runner.train(*given, policy, prompts, "algorithm.group_size=2", name=text)
        assert runner.err.count("reward.model can't see the images") == 1
        for line in run.samples():
            assert line["reward"] == pytest.approx(network(torch.tensor([ids_of(line, text)])).logits.item(), abs=1e-5)


def test_steps_are_labelled_and_a_prm_learns_and_scores_them_with_their_images(runner, folders, data):
    policy = f"model.path={folders['gemma3']}"
    chat = [{"role": "user", "content": [{"type": "image", "image": "2.png"}, {"type": "text", "text": "Why?"}]}]
    runner.set_reward(WIDTHS)
    rows = data([{"prompt": chat, "completion": "One\nTwo"}, {"prompt": "Why?", "completion": "One\nTwo"}])
    labels = outputs(runner, "label_steps", rows, policy, "algorithm.group_size=2")
    assert [line["labels"] for line in read_jsonl(labels)] == [[True, True], [False, False]]
    model = runner.train("algorithm=prm", policy, f"data.train={labels}", "optimizer.lr=0.01").path / "model"
    assert "images in 'images'" in runner.err
    plain, row = PlainScorer(model, runner.path), {"prompt": "Why?", "images": ["2.png"]}
    line, _ = read_jsonl(outputs(runner, "score", rows, "reward=model", f"reward.model.path={model}"))
    expected = [plain(row, text, []).item() for text in ("One\n", "One\nTwo\n")]
    assert line["reward/model/steps"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("family", "is_parquet"), [("smolvlm", True), ("qwen3_vl", False)])
def test_generate_writes_what_transformers_does_and_score_reads_it_back(runner, folders, data, family, is_parquet):
    rows = data(vision.PROMPTS)
    if is_parquet:
        held = [
            row | {"images": [{"bytes": (runner.path / name).read_bytes(), "path": None} for name in row["images"]]}
            for row in vision.PROMPTS
        ]
        pq.write_table(pa.Table.from_pylist(held), rows := runner.path / "held.parquet")
    runner.set_reward(WIDTHS)
    written = outputs(runner, "generate", rows, f"model.path={folders[family]}", "generator.top_k=1")
    network, processor = vision.network(folders[family]), vision.processor(folders[family])
    for row, line in zip(vision.PROMPTS, read_jsonl(written), strict=True):
        inputs = vision.inputs(processor, row["prompt"], [PIL.Image.open(runner.path / name) for name in row["images"]])
        ids = network.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert line["completion"] == processor.tokenizer.decode(ids, skip_special_tokens=True)
    for file in (written, outputs(runner, "score", written, f"model.path={folders[family]}")):
        assert [line["reward"] for line in read_jsonl(file)] == [0, 32, 32, 48, 24, 0]
