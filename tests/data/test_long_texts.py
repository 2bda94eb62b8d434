import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from rlhf.data import long_texts
from rlhf.data.chat import PromptFormat
from rlhf.data.shapes.completions import Completions, Solutions, response_of
from rlhf.data.shapes.demonstrations import Demonstrations, Documents
from rlhf.data.shapes.preferences import LabelledReplies, Pairs
from rlhf.data.shapes.prompts import Prompts
from rlhf.data.shapes.steps import LabelledSteps
from rlhf.errors import UserError
from support import templates, tiny
from support.prepared import chat

WINDOW, LIMIT = 400, 60
WORDS = ["the", "then", "other", "a", "12345", "é", "日本語", "🙂", "\n\n", "    ", "it's", "<end>", "x" * 9]
HUGE = "ab cd " * 2000


def trained(model, trainer, pre_tokenizer=None, normalizer=None):
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator([" ".join(random.Random(n).choices(WORDS, k=9)) for n in range(50)], trainer)
    backend.add_special_tokens([AddedToken("<end>", lstrip=True)])
    return backend


FEW = {"vocab_size": 60, "special_tokens": ["<unk>"], "show_progress": False}
BACKENDS = {
    "bytes": lambda: trained(
        models.BPE(),
        trainers.BpeTrainer(**FEW | {"vocab_size": 290}, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ),
    "one word, as Llama 2": lambda: trained(
        models.BPE(unk_token="<unk>", fuse_unk=True),
        trainers.BpeTrainer(**FEW, max_token_length=5),
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    ),
    "word pieces": lambda: trained(
        models.WordPiece(unk_token="<unk>", max_input_chars_per_word=12),
        trainers.WordPieceTrainer(**FEW),
        pre_tokenizers.BertPreTokenizer(),
    ),
}


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW", WINDOW)
    monkeypatch.setattr(long_texts, "_MARGIN", 16)


@pytest.fixture
def lengths(monkeypatch):
    """Lists the length of each text that the tokenizers library is given."""
    seen = []
    for name in ("encode", "encode_batch"):
        method = getattr(Tokenizer, name)

        def spy(self, given, *more, real=method, **options):
            seen.extend(map(len, [given] if isinstance(given, str) else given))
            return real(self, given, *more, **options)

        monkeypatch.setattr(Tokenizer, name, spy)
    return seen


@pytest.mark.parametrize("kind", BACKENDS)
def test_windows_and_beginnings_have_the_tokens_of_the_whole_text(kind):
    backend, draw = BACKENDS[kind](), random.Random(0)

    def encode(text):
        return backend.encode(text, add_special_tokens=False).ids

    mixed = ["".join(word + draw.choice(["", " "]) for word in draw.choices(WORDS, k=900)) for _ in range(20)]
    for text in [*mixed, *("a " + run * 5001 + " the" for run in ("x", " ", "🙂", "ж", "th"))]:
        whole = encode(text)
        assert long_texts.encode_in_windows(backend.encode, text) == whole
        for limit in (2, LIMIT, len(whole) - 1, len(whole)):
            found = encode(long_texts.shorten(text, limit, encode))
            assert (found[:limit], len(found) > limit) == (whole[:limit], len(whole) > limit)


@pytest.mark.parametrize("kind", ["bytes", "one word, as Llama 2"])
def test_a_run_of_one_character_needs_no_larger_window(kind, lengths):
    long_texts.encode_in_windows(BACKENDS[kind]().encode, "a " + "x" * 20_000)
    assert max(lengths) < 5 * WINDOW


def test_space_that_a_special_token_swallows_is_not_counted():
    backend, text = BACKENDS["bytes"](), "a" + " " * 5000 + "<end>"
    assert long_texts.shorten(text, 2, lambda text: backend.encode(text).ids) == text


def test_a_huge_row_of_few_tokens_is_kept(prepare):
    (tokenizer := tiny.tokenizer()).add_tokens(["z" * 12])
    rows = [{"prompt": "Q", "completion": "z" * 3000}]
    (example,) = prepare(Demonstrations, rows, limit=256, tokenizer=tokenizer)
    assert example.groups[0].branches[0].token_ids.tolist() == [len(tiny.TOKENS)] * 250 + [tiny.EOS]


def thinking(text):
    return chat(*["Q", f"<think>T</think>{text[:40]}"] * max(1, len(text) // 40))


ROWS = {
    "completion": (Demonstrations, lambda text: {"prompt": "Q", "completion": text}, {}),
    "prompt": (Demonstrations, lambda text: {"prompt": text, "completion": "R"}, {}),
    "text": (Demonstrations, lambda text: {"text": text}, {}),
    "one token across the seam": (
        Demonstrations,
        lambda text: {"prompt": "a", "completion": "b" + text},
        {"chat_template": "none"},
    ),
    "many turns": (Demonstrations, lambda text: {"messages": chat(*["Q", text[:6]] * (len(text) // 24 + 1))}, {}),
    "rewritten turns": (Demonstrations, lambda text: {"messages": thinking(text)}, {"style": "qwen3"}),
    "pair": (Pairs, lambda text: {"prompt": "Q", "chosen": "R", "rejected": text}, {}),
    "pair's prompt": (Pairs, lambda text: {"prompt": text, "chosen": "R", "rejected": "S"}, {}),
    "pair that parts late": (Pairs, lambda text: {"chosen": text + "R", "rejected": text + "S"}, {}),
    "scored pair": (Pairs, lambda text: {"prompt": "Q", "chosen": text, "rejected": "S"}, {"is_for_scorer": True}),
    "labelled": (LabelledReplies, lambda text: {"prompt": "Q", "completion": text, "label": True}, {}),
    "step": (LabelledSteps, lambda text: {"prompt": "Q", "completions": ["R", text, "S"], "labels": [1, 0, 1]}, {}),
    "steps' prompt": (LabelledSteps, lambda text: {"prompt": text, "completions": ["R"], "labels": [1]}, {}),
    "prompt to generate from": (Prompts, lambda text: {"prompt": text}, {}),
    "document": (Documents, lambda text: {"text": text}, {}),
}


@pytest.mark.parametrize("overlong", ["drop", "truncate", "error"])
@pytest.mark.parametrize("case", ROWS)
def test_a_huge_row_meets_the_same_end_without_being_tokenised_whole(
    prepare, lengths, monkeypatch, caplog, case, overlong
):
    kind, row, options = ROWS[case]
    options = dict(options)
    if style := options.pop("style", None):
        options["tokenizer"] = templates.tokenizer(style)

    def outcome(cache):
        caplog.clear()
        rows = [row("cd"), row(HUGE[:3000])]
        try:
            records = prepare(kind, rows, limit=LIMIT + 20, overlong=overlong, cache_dir=cache, **options)
        except UserError as error:
            return str(error).partition(" has ")[0]
        return repr(records), [message for message in caplog.messages if "longer" in message or "dropped" in message]

    found = outcome("in windows")
    assert max(lengths) < 3 * WINDOW
    assert "rows.jsonl, line 2" in str(found)
    monkeypatch.setattr(long_texts, "WINDOW", 10**9)
    assert found == outcome("whole")
    assert max(lengths) >= 3000 or kind is LabelledSteps


def test_the_error_gives_no_count_that_was_not_made(prepare):
    with pytest.raises(UserError, match=r"line 1: it has over 60 tokens\."):
        prepare(Demonstrations, [{"prompt": HUGE, "completion": "R"}], limit=LIMIT, overlong="error")


def test_rows_that_are_never_dropped_get_all_their_tokens(prepare, lengths):
    form, rows = PromptFormat(tiny.tokenizer(), "auto", {}), [{"prompt": HUGE, "completion": HUGE}]
    ((prompt, text),) = prepare(Completions, rows)
    ((begun, _),) = prepare(Solutions, rows, separator="\n")
    form.tokenizer.encode("a", truncation=True, max_length=5)  # a reward model leaves this setting behind
    found = prompt.token_ids, begun.token_ids, response_of(prompt, text, form).completion.token_ids.tolist()
    assert max(lengths) < 3 * WINDOW
    asked, said = form.tokenizer([prompt.text, HUGE + "</s>"], add_special_tokens=False)["input_ids"]
    assert found == (asked, asked, said)
