from rlhf.conf.recipe.reversal import score
from rlhf.data.generated import reversed_words, shuffled_words


def test_lists_are_labelled_with_their_reverse_and_held_out_words_are_never_trained_on():
    splits = reversed_words()
    for row in [*splits["train"], *splits["test"]]:
        assert row["prompt"] == f"Reverse these words: {' '.join(row['label'].split()[::-1])}."
    train, test = ({word for row in rows for word in row["label"].split()} for rows in splits.values())
    assert len(test) == 30
    assert train.isdisjoint(test)


def test_the_replies_for_sft_have_the_format_and_are_right_only_by_chance():
    pairs = list(zip(shuffled_words()["train"], reversed_words()["train"], strict=True))
    scores = [score(shuffled["completion"], row["label"]) for shuffled, row in pairs]
    assert all(each["format"] for each in scores)
    assert abs(sum(each["score"] for each in scores) / len(scores) - (1 / 3 + 1 / 4 + 1 / 5) / 3) < 0.02


def test_the_reward_pays_for_places_and_not_for_brevity_or_padding():
    replies = ["Reversed: c b a", "Reversed: c", "Reversed: c b a a", "Reversed: a b c", ""]
    assert [score(reply, "c b a")["score"] for reply in replies] == [1, 1 / 3, 3 / 4, 1 / 3, 0]
