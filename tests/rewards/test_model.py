import json
import re

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, processors
from transformers import AutoModelForSequenceClassification, BertConfig, PreTrainedTokenizerFast

from rlhf.rewards.model_inputs import segments
from support import tiny
from support.layouts import layouts
from support.offline import PAIRS
from support.online_oracle import Oracle
from support.replay import ADAM
from support.runs import read_jsonl, write_jsonl

ENDS_OFTEN = f"generator.eos_token_ids=[2,{','.join(map(str, range(10, 24)))}]"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"


def scored(runner, folder, *settings, train=None):
    given = ["reward=model", f"reward.model.path={folder}", "train.steps=1", ENDS_OFTEN, *settings]
    return (train or runner.train)(*given)


def decoder(folder):
    """Its padding is the EOS, which also ends every turn."""
    torch.manual_seed(5)
    network = AutoModelForSequenceClassification.from_config(tiny.network("llama", num_labels=1, pad_token_id=2).config)
    network.save_pretrained(folder)
    tiny.tokenizer(TEMPLATE).save_pretrained(folder)
    return network.eval()


def encoder(folder):
    """With a tokenizer of its own, which lowers the case and wraps a text in two marks."""
    tokens = ["?", "[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz0123456789 "]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], unk_token="?"))
    core.normalizer = normalizers.Lowercase()
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="?")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = dict(enumerate(["bad", "good", "odd"]))
    torch.manual_seed(1)
    config = BertConfig(vocab_size=40, max_position_embeddings=40, initializer_range=1.0, id2label=labels, **sizes)
    network = AutoModelForSequenceClassification.from_config(config).eval()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return network, tokenizer


def last_state(body, ids):
    return body(input_ids=torch.tensor([ids])).last_hidden_state[0, -1]


def assert_rewards(run, expected):
    found = [sample["reward"] for sample in run.samples()]
    assert len(set(found)) > 4
    assert found == pytest.approx([expected(sample).item() for sample in run.samples()], abs=1e-4)


@layouts("single", "fsdp")
def test_a_decoder_reads_its_own_template_and_scores_its_very_last_token(runner, layout):
    network = decoder(folder := runner.path / "rm")

    def expected(sample):
        text = f"[user]{sample['prompt']}</s>[assistant]{sample['completion']}</s>"
        return network.score(last_state(network.model, tiny.tokenizer().encode(text, add_special_tokens=False)))

    train = runner.train if layout == ["strategy=single"] else runner.launch
    assert_rewards(scored(runner, folder, "reward.model.micro_batch_tokens=200", *layout, train=train), expected)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ([], "{prompt}\n{completion}"),
        (["data.chat_template=none"], "{prompt}{completion}"),
        (["reward.model.max_tokens=40", "reward.model.text=transcript", "data.chat_template=none"], "{transcript}"),
        (["reward.model.text=response", "reward.model.probability=true"], "{completion}"),
    ],
)
def test_an_encoder_with_another_tokenizer_gives_the_odds_of_a_label(runner, settings, text):
    network, tokenizer = encoder(folder := runner.path / "rm")

    def shares(sample):
        sample = sample | {"transcript": tiny.tokenizer().decode(sample["prompt_ids"] + sample["completion_ids"])}
        return network(torch.tensor([tokenizer.encode(text.format(**sample))])).logits[0].double().softmax(0)

    run = scored(runner, folder, "reward.model.label=good", *settings)
    assert_rewards(run, lambda sample: shares(sample)[1] if len(settings) == 2 else shares(sample)[1].logit())
    tops = [int(shares(sample).argmax()) for sample in run.samples()]
    assert run.steps()[0]["reward/model/label_share"] == tops.count(1) / len(tops)


def test_a_long_text_is_an_error_unless_its_end_may_be_kept(runner):
    network, tokenizer = encoder(folder := runner.path / "rm")
    given = ["reward=model", f"reward.model.path={folder}", "reward.model.label=odd"]
    assert "max_tokens to keep the end" in runner.error(*given, "generator.max_new_tokens=60", name="long")

    def expected(sample):
        ids = tokenizer.encode(f"{sample['prompt']}\n{sample['completion']}")
        return network(torch.tensor([[1, *ids[-7:]]])).logits[0].double().softmax(0)[2].logit()

    run = scored(runner, folder, "reward.model.label=odd", "reward.model.max_tokens=8")
    assert_rewards(run, expected)
    assert run.steps()[0]["reward/model/truncated"] == 16


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_each_segment_is_paid_at_its_last_token(runner, model_folder, kind, monkeypatch):
    monkeypatch.setattr(segments, "_SENTENCE_END", re.compile("[A-Z]"))  # a random model writes no sentences
    folder, tokenizer = runner.path / "rm", tiny.tokenizer()
    network, own = (decoder(folder), None) if kind == "decoder" else encoder(folder)

    @torch.no_grad()
    def score(sample, text, closing=""):
        if kind == "encoder":
            return network(torch.tensor([own.encode(f"{sample['prompt']}\n{text}")])).logits[0].softmax(0)[1].logit()
        whole = f"[user]{sample['prompt']}</s>[assistant]{text}{closing}"
        return network.score(last_state(network.model, tokenizer.encode(whole, add_special_tokens=False)))

    def early(sample):
        ids = sample["completion_ids"]
        texts = {n: tokenizer.decode(ids[: n + 1], skip_special_tokens=True) for n in range(len(ids))}
        ends = [
            n
            for n in texts
            if re.fullmatch("[A-Z]", tiny.TOKENS[ids[n]]) and sample["completion"][len(texts[n]) :].strip()
        ]
        return {n: 0.5 * score(sample, texts[n]).item() for n in ends}

    settings = ["reward.model.granularity=sentence", "reward.model.weight=0.5", "algorithm=reinforce_pp", *ADAM]
    settings += ["reward.model.label=good"] if kind == "encoder" else []
    run = scored(runner, folder, *settings, "algorithm.gamma=0.8")
    assert max(len(early(sample)) for sample in run.samples()) > 1
    assert_rewards(run, lambda s: 0.5 * score(s, s["completion"], "</s>") + sum(early(s).values()))
    Oracle(advantage="reward", whiten=True, gamma=0.8, early=early).check(run, model_folder)


def save_peer(folder, tensors, config):
    folder.mkdir()
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("prefix", "stated"), [("value_head", {}), ("score", {"value_head_prefix": "score", "mean": 0.5, "std": 2.0})]
)
def test_openrlhfs_checkpoints_score_the_policys_own_ids(runner, prefix, stated):
    body, head = tiny.network("qwen2", seed=4).model, torch.randn(1, 32)
    tensors = {f"model.{name}": tensor for name, tensor in body.state_dict().items()} | {f"{prefix}.weight": head}
    folder = save_peer(runner.path / "rm", tensors, body.config.to_dict() | {"architectures": ["RewardModel"]} | stated)

    def expected(sample):
        score = head @ last_state(body, sample["prompt_ids"] + sample["completion_ids"])
        return (score - stated.get("mean", 0)) / stated.get("std", 1)

    assert_rewards(scored(runner, folder), expected)


@pytest.mark.parametrize("prefix", ["value_head", "score"])
def test_one_that_is_trained_on_from_openrlhfs_is_read_as_ours(runner, prefix):
    body = tiny.network("qwen2", seed=4).model
    tensors = {f"model.{name}": tensor for name, tensor in body.state_dict().items()}
    tensors[f"{prefix}.weight"] = torch.randn(1, 32)
    start = save_peer(runner.path / "rm", tensors, body.config.to_dict() | {"value_head_prefix": prefix})
    trained = runner.learn("reward_model", f"model.path={start}", "train.steps=1", "data.eval_rows=1", name="on")
    row = PAIRS[0] | {"completion": PAIRS[0]["chosen"]}
    given = [f"data.train={write_jsonl(runner.path / 'row.jsonl', [row])}", f"reward.model.path={trained.path}/model"]
    (line,) = read_jsonl(runner.train("algorithm=score", "reward=model", *given).path / "outputs.jsonl")
    assert line["reward"] == pytest.approx(trained.lines()[-1]["eval/chosen_score"], abs=1e-5)


@pytest.mark.parametrize("model_type", ["pairwise_rm", "qwen2"])
def test_compose_rls_two_layer_head(runner, model_type):
    backbone, dense, score = tiny.network("qwen2", seed=4), torch.randn(32, 32) / 4, torch.randn(1, 32)
    tensors = {f"lm_backbone.{name}": tensor for name, tensor in backbone.state_dict().items()}
    tensors |= {"value_head.dense.weight": dense, "value_head.score.weight": score}
    config = {"model_type": model_type, "base_config": backbone.config.to_dict(), "bias": 0.25, "n_labels": 1}

    def expected(sample):
        return (
            score @ torch.tanh(dense @ last_state(backbone.model, sample["prompt_ids"] + sample["completion_ids"]))
            - 0.25
        )

    assert_rewards(scored(runner, save_peer(runner.path / "rm", tensors, config)), expected)


def test_a_head_that_is_not_in_the_files_is_an_error_before_the_policy_loads(runner, model_folder):
    body = tiny.network("qwen2").model
    tensors = {f"model.{name}": tensor for name, tensor in body.state_dict().items()}
    stated = save_peer(runner.path / "rm", tensors, body.config.to_dict() | {"value_head_prefix": "value_head"})
    for folder, head in [(model_folder, "score.weight"), (stated, "value_head.weight")]:
        assert f"has no weights for {head}" in runner.error("reward=model", f"reward.model.path={folder}")
        assert "Loaded" not in runner.err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], "choose the one to reward, of bad, good, odd"),
        (["reward.model.label=good", "reward.model.text=chat"], "has no chat template"),
        (["reward.model.label=good", "reward.model.max_tokens=41"], "at most 40"),
        (["reward.model.granularity=sentence", "reward.model.normalize=true"], "can't be clipped or normalised"),
    ],
)
def test_mistakes_are_named(runner, settings, expected):
    encoder(folder := runner.path / "rm")
    assert expected in runner.error("reward=model", f"reward.model.path={folder}", *settings)


@pytest.mark.parametrize(
    ("answer_only", "read"), [(False, ["<think>add</think>7", "<think>maybe 7"]), (True, ["7", ""])]
)
def test_reasoning_is_read_with_its_opening_tag_or_left_out(runner, answer_only, read):
    network = decoder(folder := runner.path / "judge")
    rows = [{"prompt": "Q", "completion": text} for text in ("add</think>7", "maybe 7")]
    given = [
        "algorithm=score",
        f"data.train={write_jsonl(runner.path / 'rows.jsonl', rows)}",
        "algorithm.tokenize=true",
    ]
    given += ["data.chat_template_kwargs.enable_thinking=true", "reward=model", f"reward.model.path={folder}"]
    run = runner.train(*given, f"reward.model.answer_only={answer_only}")
    texts = [tiny.tokenizer().encode(f"[user]Q</s>[assistant]{text}</s>", add_special_tokens=False) for text in read]
    expected = [network.score(last_state(network.model, ids)).item() for ids in texts]
    assert [line["reward"] for line in read_jsonl(run.path / "outputs.jsonl")] == pytest.approx(expected, abs=1e-4)
    if answer_only:
        refused = [*given, "reward.model.answer_only=true", "reward.model.text=transcript"]
        assert "answer_only leaves out the reasoning" in runner.error(*refused, name="refused")
