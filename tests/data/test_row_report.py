import json

import pytest

from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError

GOOD = json.dumps({"prompt": "Q", "completion": "R"}) + "\n"
ROWS = GOOD * 3 + '{"prompt": "Q"}\n{"prompt": \n{"prompt": "S"}\n' + GOOD * 4


def test_bad_rows_are_skipped_and_counted_by_reason(prepare, caplog):
    kept = prepare(Demonstrations, ROWS, max_bad_share=0.3)
    assert [example.origin for example in kept] == [f"rows.jsonl, line {n}" for n in (1, 2, 3, 7, 8, 9, 10)]
    assert "2 of 10 rows are bad and were skipped. The first: rows.jsonl, line 4: 'completion' is miss" in caplog.text
    assert "1 of 10 rows are bad and were skipped. The first: rows.jsonl, line 5: invalid JSON" in caplog.text


@pytest.mark.parametrize("is_cached", [False, True])
def test_past_the_share_the_run_stops(prepare, is_cached):
    if is_cached:
        prepare(Demonstrations, ROWS, max_bad_share=1)
    with pytest.raises(UserError, match=r"(?s)line 4: 'completion'.*over 0.29 of its 10 rows are bad.*max_bad_share"):
        prepare(Demonstrations, ROWS, max_bad_share=0.29)


def test_with_none_left_the_run_stops(prepare):
    with pytest.raises(UserError, match=r"(?s)none is left of its 1 rows.*line 1"):
        prepare(Demonstrations, [{"prompt": "Q", "completion": None}], max_bad_share=1)


def test_faults_of_ever_new_kinds_make_a_short_report(prepare, caplog):
    rows = [{"messages": [{"role": f"role{n}", "content": "Q"}]} for n in range(50)]
    sound = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "R"}]}
    assert len(prepare(Demonstrations, [*rows, sound], max_bad_share=1)) == 1
    assert caplog.text.count("are bad") == 13
    assert "38 of 51 rows are bad" in caplog.text
