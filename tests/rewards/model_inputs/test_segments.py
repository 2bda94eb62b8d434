import pytest

from rlhf.rewards.model_inputs.segments import segment_ends


@pytest.mark.parametrize(
    ("marked", "granularity"),
    [
        ('It costs 3.50, e.g. for Dr. J. Smith.| "Really?"| Yes!| No. ', "sentence"),
        ("Steps:|\n1. Add them|\n\n2. Check.\n", "sentence"),
        ("\u4f60\u597d\u3002|\u518d\u89c1\u3002", "sentence"),
        ("One two three four five, six seven eight nine ten.", "sentence"),
        ("Well, one two three four,| five six seven eight nine; ten.| Done, at last.", "subsentence"),
        ("", "subsentence"),
    ],
)
def test_cuts(marked, granularity):
    text = marked.replace("|", "")
    for end in sorted(segment_ends(text, granularity), reverse=True):
        text = f"{text[:end]}|{text[end:]}"
    assert text == marked
