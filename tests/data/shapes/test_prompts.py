import json

import pytest

from rlhf.data.chat import PromptFormat
from rlhf.data.generated import addition
from rlhf.data.loading import load_datasets
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from support import tiny
from support.runs import write_jsonl
from support.settings import QUIET, job

HELLO = [{"role": "user", "content": "Hi"}]
FORMATTED = "<s><|user|>Hi</s><|assistant|>"


@pytest.fixture
def load(tmp_path):
    def load(rows, *overrides, template=tiny.TEMPLATE, room=None):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(rows) if isinstance(rows, bytes) else write_jsonl(path, rows)
        data = job(f"data.train={path}", *overrides).data
        form = PromptFormat(tiny.tokenizer(template), data.chat_template, data.chat_template_kwargs)
        return list(load_datasets(Prompts(form, data, room, None), QUIET).train)

    return load


def seen(prompt):
    return tiny.tokenizer().decode(prompt.token_ids)


@pytest.mark.parametrize("content", ["Hi", HELLO, FORMATTED, FORMATTED.removeprefix("<s>")])
def test_the_template_and_the_bos_are_applied_exactly_once(load, content):
    assert seen(*load([{"prompt": content}])) == FORMATTED


def test_text_that_only_mentions_a_marker_still_gets_the_template(load):
    assert seen(*load([{"prompt": "Is <|user|> a tag?"}])) == FORMATTED.replace("Hi", "Is <|user|> a tag?")


def test_without_a_template_text_stays_bare(load):
    assert seen(*load([{"prompt": "Hi"}], "data.chat_template=none")) == "<s>Hi"
    assert seen(*load([{"prompt": "<s>Hi"}], template=None)) == "<s>Hi"


def test_template_arguments_and_files(load, tmp_path):
    assert seen(*load([{"prompt": "Hi"}], "data.chat_template_kwargs.enable_thinking=true")) == FORMATTED + "<think>"
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[0].content }} A:")
    assert seen(*load([{"prompt": "Hi"}], f"data.chat_template={tmp_path}/mine.jinja")) == "Q: Hi A:"


def test_a_last_assistant_turn_is_continued_with_a_warning(load, caplog):
    assert seen(*load([{"prompt": [*HELLO, {"role": "assistant", "content": "Well"}]}])) == FORMATTED + "Well"
    assert "1 of 1 prompts end in an assistant's turn" in caplog.text


def test_long_prompts_are_dropped_whole_and_counted(load, caplog):
    rows = [{"prompt": "x" * 30}, {"prompt": "Hi"}]
    assert seen(*load(rows, room=16)) == FORMATTED
    assert "1 of 2 prompts are longer than 16 tokens" in caplog.text
    with pytest.raises(UserError, match="none is left"):
        load(rows[:1], room=16)


def test_mixed_types_and_differing_objects_arrive_as_written(load):
    rows = [{"question": "A", "answer": 42, "tool": {"a": 1}}, {"question": "B", "answer": "1/2", "tool": {"b": 2}}]
    prompts = load(rows)
    assert [prompt.label for prompt in prompts] == [42, "1/2"]
    assert [prompt.columns for prompt in prompts] == rows


def test_named_columns_win_over_detection(load):
    rows = [{"prompt": "A", "label": 1, "q": "B", "1": 2}]
    (prompt,) = load(rows, "data.columns.prompt=q", "data.columns.label=1")
    assert (prompt.content, prompt.label) == ("B", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    text = '{"prompt": "é\u2028${x}"}\r\n\r\n{"prompt": "007"}'
    assert [prompt.content for prompt in load(text.encode(encoding))] == ["é\u2028${x}", "007"]


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (b"", [], "has no rows"),
        (b'{"prompt": "A"}\n\n{"prompt": "B"', [], r"line 3: invalid JSON at column \d+"),
        (b'{"prompt": "A"}\n{"prompt": "\xe9"}', [], "line 2: this isn't UTF-8"),
        (b'{"prompt": "A"}\n["A"]', [], "line 2: this is a list"),
        (b'{"prompt": "A", "prompt": "B"}', [], "line 1: the key 'prompt' appears twice"),
        (b'{"prompt": "\\ud83d"}', [], "line 1: 'prompt' holds half of a surrogate pair"),
        ([{"text": "A"}], [], r"(?s)no prompt column.*'text'.*data\.columns\.prompt"),
        ([{"question": "A"}], ["data.columns.prompt=questoin"], "no column 'questoin'.*Did you mean question"),
        ([{"prompt": "A"}, {"other": "B"}], [], "line 2: 'prompt' is missing"),
        ([{"prompt": 7}], [], "line 1: 'prompt' must be text or a list"),
        ([{"prompt": [{"who": "human", "value": "A"}]}], [], "line 1: 'prompt' must be text or a list"),
        ([{"prompt": HELLO}], ["data.chat_template=none"], "line 1: the prompt is a chat"),
        ([{"prompt": "A"}], ["data.chat_template=lost.jinja"], "no file lost.jinja"),
        ([{"prompt": "A"}], ["data.split=test"], "no subsets or splits"),
        ([{"prompt": "A"}], ["data.eval=nobody/nothing"], "data.eval: can't load nobody/nothing"),
    ],
)
def test_bad_data_is_named(load, rows, overrides, message):
    with pytest.raises(UserError, match=message):
        load(rows, *overrides)


def test_a_hub_layout_is_read_by_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    (folder / "main").mkdir(parents=True)
    splits = [{"split": split, "path": f"main/{split}.jsonl"} for split in ("train", "test")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': splits}])}\n---\n"
    )
    for split in ("train", "test"):
        write_jsonl(folder / "main" / f"{split}.jsonl", [{"question": f"{split} {n}", "answer": "1"} for n in (1, 2)])
    data = job(
        f"data.train={folder}",
        "data.subset=main",
        f"data.eval.held={folder}",
        "data.eval_subset=main",
        "data.eval_rows=1",
    ).data
    sets = load_datasets(Prompts(PromptFormat(tiny.tokenizer(), "auto", {}), data, None, None), QUIET)
    assert [prompt.content for prompt in [*sets.train, *sets.eval["eval/held/"]]] == ["train 1", "train 2", "test 1"]


def test_held_out_sums_are_not_trained_on_in_either_order():
    def pairs(rows):
        numbers = [sorted(map(int, row["prompt"][8:-1].split(" + "))) for row in rows]
        assert [sum(pair) for pair in numbers] == [row["label"] for row in rows]
        return set(map(tuple, numbers))

    splits = addition()
    assert len(pairs(splits["test"])) == 50
    assert not pairs(splits["test"]) & pairs(splits["train"])
