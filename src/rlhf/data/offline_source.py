"""The source of training groups for offline algorithms, which draws them from a tokenised data set."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlhf.data.chat import PromptFormat, detokenize
from rlhf.data.loading import Datasets
from rlhf.data.order import RowOrder
from rlhf.data.records import Records
from rlhf.protocols import Learner, LossEvaluator, Progress, Workload
from rlhf.types import Example, Group, Metrics, StepInfo, branches_of


def groups_of(examples: Iterable[Example]) -> list[Group]:
    """Returns the groups of all the examples in one list."""
    return [group for example in examples for group in example.groups]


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
    progress: Progress
    is_for_scorer: bool

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    @property
    def fingerprint(self) -> str:
        return self.sets.fingerprint

    def workload(self, steps: int) -> Workload:
        return Workload(self.sets.by_name, self.sets.longest_taken(self.order, steps))

    def load(self) -> None:
        """Does nothing, since a data set has no model to load."""

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        examples = [self.sets.train[row] for row in self.order.take()]
        sampled = [(example.origin, group) for example in examples for group in example.groups][: self.sample_groups]
        for origin, group in sampled:
            self._record(origin, group)
        groups = groups_of(examples)
        return groups, {"rows": len(examples), "targets": sum(len(branch.targets) for branch in branches_of(groups))}

    def _record(self, origin: str, group: Group) -> None:
        """Attaches to each branch of the group the line that samples.jsonl gets for it."""
        tokenizer = self.form.tokenizer
        prompt = detokenize(tokenizer, group.prompt_ids, keep_special_tokens=True)
        for branch in group.branches:
            text = detokenize(
                tokenizer, branch.token_ids[: -1 if self.is_for_scorer else None], keep_special_tokens=True
            )
            labels = {"labels": branch.labels} if branch.labels else {}
            branch.record = {"origin": origin, "prompt": prompt, "completion": text, **labels}

    def batches(self, records: Records[Example], phase: str) -> Iterator[list[Group]]:
        """Yields the groups of `records` a batch at a time, in order, under a progress bar named `phase`."""
        with self.progress.phase(phase, len(records)) as advance:
            for start in range(0, len(records), self.batch_size):
                yield groups_of(batch := records[start : start + self.batch_size])
                advance(len(batch))

    def batches_to_come(self, steps: int, phase: str) -> Iterator[list[Group]]:
        """Yields the batches of the next `steps` steps and of every evaluation set, without advancing the order."""
        order = copy.copy(self.order)
        with self.progress.phase(phase, steps) as advance:
            for _ in range(steps):
                yield groups_of(self.sets.train[row] for row in order.take())
                advance(1)
        for records in self.sets.eval.values():
            yield from self.batches(records, phase)

    def evaluate(self, step_info: StepInfo, assess: LossEvaluator) -> Metrics:
        metrics: Metrics = {}
        for prefix, records in self.sets.eval.items():
            metrics |= {prefix + name: value for name, value in assess(self.batches(records, prefix[:-1])).items()}
        return metrics

    def publish(self, policy: Learner) -> None:
        """Does nothing, since a data set doesn't depend on the policy's weights."""

    def state(self) -> dict[str, Any]:
        return self.order.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)

    def close(self) -> None:
        """Does nothing, since the memory-mapped records need no closing."""
