import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import tiny

CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in [("Hi", "Yo"), ("2+2", "4")]
]


def base_model(folder, change):
    network = tiny.network("llama", tie_word_embeddings=False)
    change(network.lm_head.weight.data)
    network.save_pretrained(tiny.save("llama", folder))


def with_equal_rows(head):
    head[1:17] = head[1].clone()


def with_the_mean_row(head):
    head[tiny.EOS] = head.mean(0)


def override_in(text):
    return re.findall(r"'(model\.lora\.\S+)'", text)


def test_lora_says_why_it_cannot_learn_to_stop_and_learns_with_the_override(runner):
    base_model(runner.path / "base", with_equal_rows)

    def chance_of_stopping(name, *more):
        settings = ["model.path=base", "model.lora.rank=16", "train.steps=40", "optimizer.eps=1e-8", *more]
        run = runner.learn("sft", *settings, rows=CHATS, name=name)
        ids = tiny.tokenizer().apply_chat_template(CHATS[0]["messages"], return_dict=False)
        logits = AutoModelForCausalLM.from_pretrained(run.path / "model")(torch.tensor([ids[:-1]])).logits
        return logits[0, -1].softmax(-1)[tiny.EOS]

    assert chance_of_stopping("frozen") <= 1 / 16
    assert "</s>, which the model seems never to have learnt" in runner.err
    assert (override := override_in(runner.err)) == [f"model.lora.trainable_token_indices=[{tiny.EOS}]"]
    assert chance_of_stopping("mended", *override) > 0.9
    assert not override_in(runner.err)


@pytest.mark.parametrize(
    ("change", "more", "indices"),
    [
        (with_the_mean_row, ["algorithm=dpo"], "2"),
        (with_equal_rows, ["model.lora.trainable_token_indices=[70]"], "2,70"),
        (with_equal_rows, ["model.lora.modules_to_save=[embed_tokens]"], "2"),
        (with_equal_rows, ["model.lora.modules_to_save=[lm_head]"], None),
        (with_equal_rows, ["model.lora.rank=0"], None),
        (with_equal_rows, ["algorithm=reward_model"], None),
        (lambda head: head[3:17].zero_(), [], None),  # no reply holds these tokens
    ],
)
def test_only_a_token_that_must_be_written_and_cannot_be_learnt_is_warned_of(runner, change, more, indices):
    base_model(runner.path / "base", change)
    algorithm = [] if any(each.startswith("algorithm=") for each in more) else ["algorithm=sft"]
    runner.train(*algorithm, "model.path=base", "model.lora.rank=2", "train.steps=1", *more)
    assert override_in(runner.err) == ([f"model.lora.trainable_token_indices=[{indices}]"] if indices else [])
