"""The names that data sets usually give to the column of each field."""

# For each field, groups of names from the surest down. Two names of one group are a tie, which the user must break.
USUAL_NAMES = {
    "prompt": (
        *("prompt", "prompt_ids prompt_input_ids", "question.problem", "question problem instruction", "query"),
        *("input", "messages conversations conversation context_messages"),
    ),
    "messages": ("messages conversations conversation",),
    "completion": (
        *("completion", "completion_ids", "response output", "solution", "answer target ground_truth", "chosen"),
        "extra_info.answer",
    ),
    "label": (
        *("question.ground_truth_answer", "label", "reward_model.ground_truth verified_answer"),
        *("answer target ground_truth", "solution"),
    ),
    "input": ("input context",),
    "system": ("system system_prompt",),
    "tools": ("tools", "functions"),
    "text": ("text", "content document"),
    "chosen": ("chosen", "chosen_ids chosen_input_ids", "chosen_response response_chosen"),
    "rejected": ("rejected", "rejected_ids rejected_input_ids", "rejected_response response_rejected"),
    "chosen_reward": ("chosen_reward", "score_chosen chosen_score chosen_rating"),
    "rejected_reward": ("rejected_reward", "score_rejected rejected_score rejected_rating"),
    "images": ("images", "image"),
    "steps": ("completions steps",),
}

# Every algorithm needs one of these fields, so an object without any of them is no row.
MAIN_FIELDS = ("prompt", "messages", "text", "chosen")
MAIN_NAMES = (
    *(name for field in MAIN_FIELDS for names in USUAL_NAMES[field] for name in names.split()),
    *("input_ids", "tokens"),
)


def plain_name(name: str) -> str:
    """Returns the form in which column names are compared, where case and spaces don't count."""
    return "_".join(name.casefold().split())
