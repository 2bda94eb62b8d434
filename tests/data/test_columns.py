import pytest

from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError
from support.prepared import A, U, shown

ONE = [f"<s>{U}Q</s>{A}«R</s>»"]


def test_an_ambiguous_file_gets_its_columns_and_the_override_to_type(prepare):
    rows = [{"question": "Q", "response": "R", "output": "X"}]
    with pytest.raises(UserError) as raised:
        prepare(Demonstrations, rows)
    assert str(raised.value) == (
        "data.train: several columns of rows.jsonl could be the completion. Its columns are 'question', 'response', "
        "'output'.\nChoose with data.columns.completion=response or data.columns.completion=output."
    )
    assert shown(prepare(Demonstrations, rows, columns={"completion": "response"})) == ONE


def test_the_columns_taken_and_left_are_logged_at_every_start(prepare, caplog):
    for _ in range(2):
        prepare(Demonstrations, [{"question": "Q", "answer": "R", "id": 1}])
    assert caplog.text.count("with prompt in 'question', completion in 'answer'. Other columns: 'id'.") == 2


def test_nested_columns_and_a_field_turned_off(prepare):
    rows = [{"a": {"b": {"c": "Q"}}, "a.d": "R", "system": "unwanted"}]
    assert shown(prepare(Demonstrations, rows, columns={"prompt": "a.b.c", "completion": "a.d", "system": ""})) == ONE


def test_a_column_that_the_first_row_lacks_is_found(prepare):
    rows = [{"instruction": "Q", "output": "R"}, {"instruction": "Q", "input": "I", "output": "R"}]
    assert shown(prepare(Demonstrations, rows)) == [*ONE, f"<s>{U}Q\n\nI</s>{A}«R</s>»"]


def test_a_context_is_never_left_out_silently(prepare, caplog):
    rows = [{"question": "Q", "context": "C", "answer": "R"}]
    assert shown(prepare(Demonstrations, rows, columns={"input": "context"})) == [f"<s>{U}Q\n\nC</s>{A}«R</s>»"]
    assert shown(prepare(Demonstrations, rows, columns={"input": ""})) == ONE
    assert "isn't read" not in caplog.text
    assert shown(prepare(Demonstrations, rows)) == ONE
    assert "'context' isn't read as part of the prompt. Set data.columns.input=context" in caplog.text
    prepare(Demonstrations, [{"instruction": "Answer", "query": "Q", "output": "R"}])
    assert "Set data.columns.input=query" in caplog.text


def test_a_column_named_for_chats_is_plain_text_only_when_chosen(prepare):
    rows = [{"conversation": "Q", "completion": "R"}]
    assert shown(prepare(Demonstrations, rows, columns={"prompt": "conversation"})) == ONE
    with pytest.raises(UserError, match="'conversation' must be a list"):
        prepare(Demonstrations, rows)


def test_a_reply_beside_a_text_is_never_left_out_silently(prepare, caplog):
    rows = [{"content": "Q", "summary": "R"}]
    with pytest.raises(UserError, match="no prompt column"):
        prepare(Demonstrations, rows, columns={"completion": "summary"})
    assert shown(prepare(Demonstrations, rows, columns={"prompt": "content", "completion": "summary"})) == ONE
    prepare(Demonstrations, rows, columns={"text": "content"})
    assert "isn't read" not in caplog.text
    prepare(Demonstrations, rows)
    assert "set data.columns.prompt=content data.columns.completion=summary" in caplog.text


def test_a_named_column_that_goes_unread_is_reported(prepare, caplog):
    prepare(Demonstrations, [{"prompt": "Q", "answer": "R", "best": "X"}], columns={"chosen": "best"})
    assert "data.columns.chosen isn't read" in caplog.text


def test_a_column_of_images_is_reported(prepare, caplog):
    row = {"prompt": "<image>Q", "answer": "R", "images": []}
    prepare(Demonstrations, [row])
    assert "text only" not in caplog.text
    prepare(Demonstrations, [row, row | {"images": ["a.png"]}])
    assert "'images' isn't shown to the model" in caplog.text
