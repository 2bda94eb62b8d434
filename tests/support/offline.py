"""Ten rows for each offline algorithm, of many lengths."""


def _text(n, salt):
    return (
        "".join("xyz 12.Qk"[(n * 7 + salt * 3 + place * place) % 9] for place in range(1 + (n * 5 + salt) % 11)) + "."
    )


def _question(n):
    return f"Count to {n}" + "!" * n


def _chat(n):
    turns = [[("user", _question(n + turn)), ("assistant", _text(n, turn))] for turn in range(1 + n % 3)]
    return [{"role": role, "content": content} for turn in turns for role, content in turn]


CHATS = [{"messages": _chat(n)} for n in range(10)]
DOCUMENTS = [{"text": _text(n, 0) * (1 + n % 4)} for n in range(10)]
# In every third pair the replies start alike, and in the fifth one is the start of the other.
PAIRS = [
    {
        "prompt": _question(n),
        "chosen": "Well, " * (n % 3 == 0) + _text(n, 0),
        "rejected": "Well, " * (n % 3 == 0) + _text(n, 0) * (n == 4) + _text(n, 1),
        "chosen_reward": n / 4,
        "rejected_reward": 0.5 - n % 2,
    }
    for n in range(10)
]
LABELLED = [{"prompt": _question(n), "completion": _text(n, 0), "label": n % 3 > 0} for n in range(10)]
SOLUTIONS = [
    {
        "prompt": _question(n),
        "completions": [_text(n, step) for step in range(1 + n % 4)],
        "labels": [step < n % 3 for step in range(1 + n % 4)],
    }
    for n in range(10)
]

ROWS = {
    **dict.fromkeys(["sft", "distill"], CHATS),
    "pretrain": DOCUMENTS,
    **dict.fromkeys(["dpo", "ipo", "simpo", "orpo", "reward_model"], PAIRS),
    **dict.fromkeys(["kto", "classifier"], LABELLED),
    "prm": SOLUTIONS,
}
