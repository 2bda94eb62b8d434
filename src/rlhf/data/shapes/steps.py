"""The shape for training a process reward model: solutions in steps, each step with a label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data import values
from rlhf.data.chat import PromptFormat
from rlhf.data.columns import Column, Columns
from rlhf.data.loss_masks import MaskedTokens
from rlhf.data.row_report import RowNotes, UnusableRow
from rlhf.data.shapes.base import ConvertedRow, RowConverter
from rlhf.data.shapes.offline import NOTHING_TO_LEARN, OfflineShape
from rlhf.data.shapes.prompt_reader import Content, PromptReader, TokenIds
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.types import Branch, Example, Group

Solution = list[tuple[str, float | None]]  # a step without a label is read, but not trained on
_Solutions = Callable[[Row], tuple[Content | None, list[Solution]]]

_FIRST_STEP = "Step 1:"


def step_tokens(
    form: PromptFormat, prompt_ids: list[int], steps: Sequence[str], separator: str, limit: int | None = None
) -> tuple[list[int], list[bool]]:
    """Returns a solution's tokens and a mask of each step's last one, stopping once they are more than `limit`.

    Steps and separators are tokenised apart, so that no token spans two steps.
    """
    ids, mask, gap = list(prompt_ids), [False] * len(prompt_ids), form.encode_part(separator)
    for step in steps:
        if limit is not None and len(ids) > limit:
            break
        part = form.encode_part(form.shorten(step, limit)) + gap
        ids += part
        mask += [at == len(part) for at in range(1, len(part) + 1)]
    return ids, mask


@dataclass(frozen=True)
class LabelledSteps(OfflineShape):
    """A prompt with a branch for each solution, which is labelled at the last token of each step."""

    separator: str = "\n"

    def converter(self, columns: Columns) -> RowConverter[Example]:
        solutions_of = self._solutions_reader(columns)

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[Example]:
            prompt, solutions = solutions_of(row)
            if isinstance(prompt, TokenIds):
                prompt_ids = list(prompt)
            elif prompt:
                (prompt_ids,) = self.form.encode([self.form.shorten(self.form.render(prompt, ""), self.limit)])
            else:
                (prompt_ids,) = self.form.bare.encode([""])
            if not (labelled := [each for each in solutions if any(label is not None for _, label in each)]):
                raise UnusableRow(NOTHING_TO_LEARN)
            branches = [self._branch(prompt_ids, solution, notes) for solution in labelled]
            example = Example(row.origin, [Group(prompt_ids, branches)], bool(prompt and self.form.template))
            length = len(prompt_ids) + max(len(branch.token_ids) for branch in branches) - 1
            return ConvertedRow([(example, length)], prompt or solutions)

        return convert

    def _branch(self, prompt_ids: list[int], solution: Solution, notes: RowNotes) -> Branch:
        """Tokenises one solution, with its labels and a mask of where the model's outputs are read."""
        ids, ends = step_tokens(self.form, prompt_ids, [step for step, _ in solution], self.separator, self.limit)
        self.check_in_vocabulary(ids)
        has_label = iter(label is not None for _, label in solution)
        is_whole = self.limit is None or len(ids) <= self.limit
        ((ids, mask, _),) = self.fit_to_limit(
            [MaskedTokens(ids, [end and next(has_label) for end in ends], is_whole)], notes
        )
        labels = [label for _, label in solution if label is not None][: sum(mask)]
        # A model's outputs lie where a next token would be predicted, so the mask moves on by one.
        return Branch([*ids[len(prompt_ids) :], 0], mask=[False, *mask[len(prompt_ids) :]], labels=labels)

    def _solutions_reader(self, columns: Columns) -> _Solutions:
        """Returns the reader for the source's layout: PRM800K's, a list of steps, or a text with step markers."""
        if columns.has("label.steps") and not columns.is_named("steps", "label"):
            rated = columns.require("steps", ["label.steps"])
            prompt_reader = PromptReader(columns, columns.require("prompt"), self.form, self.settings)
            return lambda row: (prompt_reader(row), _prm800k_solutions(values.as_list(rated(row), rated), rated))
        steps, labels = columns.find("steps"), columns.require("label", ("labels", "label"))
        prompt_reader = PromptReader(columns, text := columns.require("prompt"), self.form, self.settings)
        if steps is not None:
            return lambda row: (
                prompt_reader(row),
                [_labelled_steps(values.as_list(steps(row), steps), labels(row), steps, labels)],
            )
        if self.settings.step_marker not in str(text.example):
            raise UserError(
                f"{columns.missing_error('steps')} If a mark ends each step within {text}, set data.step_marker."
            )

        def read(row: Row) -> tuple[Content | None, list[Solution]]:
            prompt, solution = _steps_marked_in_text(row, text, labels, self.settings.step_marker)
            return prompt_reader.apply_templates(prompt, row) if prompt else None, [solution]

        return read


def _labelled_steps(steps: list[Any], given: Any, column: Column, labels: Column) -> Solution:
    """Pairs each step with its label."""
    if len(verdicts := values.as_list(given, labels)) != len(steps):
        raise UserError(f"{labels} needs an entry for each step, but has {len(verdicts)} for {len(steps)}.")
    return [
        (values.as_text(step, f"a step in {column}"), None if verdict is None else values.as_label(verdict, labels))
        for step, verdict in zip(steps, verdicts, strict=True)
    ]


def _steps_marked_in_text(row: Row, column: Column, labels: Column, marker: str) -> tuple[str, Solution]:
    """Returns the prompt and the labelled steps of a text in which `marker` ends each step.

    OpenRLHF lists the labels. Math-Shepherd repeats the text, with each label in the place of its marker.
    """
    *pieces, _ = values.as_text(column(row), column).split(marker)
    if isinstance(given := values.parse_nested(labels(row)), str):
        repeated, given = given, []
        for piece in map(str.strip, pieces):
            if not (repeated := repeated.lstrip()).startswith(piece):
                raise UserError(f"{labels} isn't {column} with + or - for each {marker}. Mend or remove the row.")
            repeated = repeated.removeprefix(piece).lstrip()
            given.append(repeated[:1])
            repeated = repeated[1:]
    if not pieces:
        raise UserError(f"{column} has no {marker} to end a step. Mend or remove the row.")
    prompt, found, first = pieces[0].partition(_FIRST_STEP)
    steps = [step.strip() for step in (found + first or prompt, *pieces[1:])]
    return prompt.strip() if found else "", _labelled_steps(steps, given, column, labels)


def _prm800k_solutions(steps: list[Any], column: Column) -> list[Solution]:
    """Returns a PRM800K row's solutions: the path taken, and each rated alternative after the steps before it.

    A neutral rating counts as good.
    """
    path: Solution = []
    others: list[Solution] = []
    try:
        for step in steps:
            offers = [(values.as_text(each["text"], column), each["rating"]) for each in step["completions"] or []]
            rated: Solution = [(text, None if rating is None else float(rating >= 0)) for text, rating in offers]
            taken = None if step["chosen_completion"] is None else rated.pop(step["chosen_completion"])
            if taken is None and step["human_completion"]:
                taken = values.as_text(step["human_completion"]["text"], column), 1.0
            others += [[*((text, None) for text, _ in path), offer] for offer in rated]
            if taken is None:
                break
            path.append(taken)
    except (KeyError, IndexError, TypeError) as error:
        raise values.invalid(column, "steps as PRM800K has them", steps) from error
    return [path, *others]
