"""The source of training groups for offline algorithms, which draws them from a tokenised data set."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rlhf.data.chat import PromptFormat, detokenize
from rlhf.data.loading import Datasets
from rlhf.data.order import RowOrder
from rlhf.data.records import Records
from rlhf.images.image import image_columns, shown_in
from rlhf.protocols import Learner, LossEvaluator, Progress, Ranks, Workload
from rlhf.shares import locate, own_share, sum_over_ranks
from rlhf.types import Example, Group, Metrics, StepInfo, branches_of


def groups_of(examples: Iterable[Example]) -> list[Group]:
    """Returns the groups of all the examples in one list."""
    return [group for example in examples for group in example.groups]


def own_examples(records: Records[Example], rows: Sequence[int], ranks: Ranks) -> list[Example]:
    """Reads this rank's share of a batch, given the row indices of the whole batch."""
    return [records[row] for row in own_share(ranks, rows)]


@dataclass
class ExampleSource:
    """A source that gives each step the next batch of a data set's examples.

    The first `sample_groups` groups of a step are also decoded to text, for samples.jsonl.
    """

    sets: Datasets[Example]
    order: RowOrder
    batch_size: int
    sample_groups: int
    form: PromptFormat  # kept for saving, since a template's file may change during a run
    is_for_scorer: bool
    ranks: Ranks
    progress: Progress

    @property
    def fingerprint(self) -> str:
        return self.sets.fingerprint

    def workload(self, steps: int) -> Workload:
        return Workload(self.sets.by_name, self.sets.longest_taken(self.order, steps))

    def sync_weights(self, policy: Learner) -> None:
        """Does nothing, since a data set doesn't depend on the policy's weights."""

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        examples = own_examples(self.sets.train, self.order.take(), self.ranks)
        groups = groups_of(examples)
        start, _ = locate(self.ranks, len(groups))
        with_origins = [(example.origin, group) for example in examples for group in example.groups]
        for origin, group in with_origins[: max(0, self.sample_groups - start)]:
            self._record(origin, group)
        counts = {"rows": len(examples), "targets": sum(len(branch.targets) for branch in branches_of(groups))}
        return groups, dict(sum_over_ranks(self.ranks, counts))

    def _record(self, origin: str, group: Group) -> None:
        """Attaches to each branch of the group the line that samples.jsonl gets for it."""
        tokenizer = self.form.tokenizer
        prompt = detokenize(tokenizer, group.prompt_ids, keep_special_tokens=True)
        for branch in group.branches:
            token_ids = branch.token_ids[: -1 if self.is_for_scorer else None].tolist()
            text = detokenize(tokenizer, token_ids, keep_special_tokens=True)
            labels = {"labels": branch.labels} if branch.labels else {}
            images = image_columns(shown_in(group.sequence(branch), branch.images))
            branch.record = {"origin": origin, "prompt": prompt, **images, "completion": text, **labels}

    def batches(self, records: Records[Example], phase: str) -> Iterator[list[Group]]:
        """Yields this rank's share of each batch of `records`, in order, under a progress bar named `phase`."""
        with self.progress.phase(phase, len(records)) as advance:
            for start in range(0, len(records), self.batch_size):
                rows = range(len(records))[start : start + self.batch_size]
                yield groups_of(own_examples(records, rows, self.ranks))
                advance(len(rows))

    def batches_to_come(self, steps: int, phase: str) -> Iterator[list[Group]]:
        """Yields the batches of the next `steps` steps and of every evaluation set, without advancing the order."""
        order = copy.copy(self.order)
        with self.progress.phase(phase, steps) as advance:
            for _ in range(steps):
                yield groups_of(own_examples(self.sets.train, order.take(), self.ranks))
                advance(1)
        for records in self.sets.eval.values():
            yield from self.batches(records, phase)

    def evaluate(self, step_info: StepInfo, evaluate_loss: LossEvaluator) -> Metrics:
        metrics: Metrics = {}
        for prefix, records in self.sets.eval.items():
            means = evaluate_loss(self.batches(records, prefix.removesuffix("/")))
            metrics |= {prefix + name: value for name, value in means.items()}
        return metrics
