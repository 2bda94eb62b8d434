"""Asks a reward model or a classifier. Each rank holds it whole, and scores its own share."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from rlhf.errors import UserError
from rlhf.kernels.backends import dtype_of, has_bf16
from rlhf.models.classifier import ClassifierFiles, ScoreQuery
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.process import COMBINATIONS, CombinationName, StepReader
from rlhf.rewards.segments import Granularity, beginnings
from rlhf.rewards.texts import TextName, TextReader
from rlhf.types import Metrics, Prompt, Response, Scores, StepInfo, shared_length

log = logging.getLogger(__name__)


class ModelRewardSettings(RewardSettings):
    operational = frozenset({"precision", "micro_batch_tokens", "offload"})
    is_cheap = False
    has_weights = True

    path: str
    revision: str | None
    label: str | None
    probability: bool
    text: TextName
    max_tokens: PositiveInt | None
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch_tokens: PositiveInt
    offload: bool
    granularity: Granularity | Literal["step"]
    standardize: bool | Literal["auto"] = "auto"
    steps: CombinationName = "min"
    step_separator: Annotated[str, Field(min_length=1)] | None = None
    answer_only: bool = False

    @model_validator(mode="after")
    def _segments_are_paid_as_given(self) -> Self:
        if self.granularity != "response" and (self.clip or self.normalize):
            raise UserError(f"A reward with granularity={self.granularity} can't be clipped or normalised. Set weight.")
        if self.steps == "product" and not self.probability:
            raise UserError("A reward with steps=product multiplies probabilities. Set its probability=true.")
        return self

    def build(self, name: str, context: RewardContext) -> "ModelReward":
        return ModelReward(name, self, context)


class ModelReward:
    def __init__(self, name: str, settings: ModelRewardSettings, context: RewardContext) -> None:
        self._name, self._key, self._settings, self._device = name, f"reward.{name}", settings, context.device
        self._files = ClassifierFiles(self._key, settings.path, settings.revision)
        tokenizer, self._policys_tokenizer = self._files.tokenizer, context.tokenizer
        if settings.granularity != "response":
            context.token_limit(name)
            if context.has_episodes:
                raise UserError(f"{self._key}.granularity: an episode is scored as a whole. Choose response.")
        if settings.standardize is True and not self._files.has_statistics:
            raise UserError(f"{self._key}.standardize: {settings.path} stores no mean and std. Use normalize=true.")
        is_standardized = self._files.has_custom_head if settings.standardize == "auto" else settings.standardize
        self._classifier = self._files.load(dtype_of(settings.precision, has_bf16(self._device)), is_standardized)
        self._label = self._chosen_label()
        text = self._files.input_format.get("text", "auto") if settings.text == "auto" else settings.text
        shares_tokens = bool(context.tokenizer and context.tokenizer.get_vocab() == tokenizer.get_vocab())
        reads_tokens = text == "transcript" or settings.granularity != "response" or self._files.labels_steps
        if settings.answer_only and reads_tokens:
            raise UserError(
                f"{self._key}.answer_only leaves out the reasoning, which a transcript, segments and steps are made "
                "of. Drop it, or choose text=chat and granularity=response with a model that scores whole responses."
            )
        is_decoder = self._classifier.scores_every_token
        self._reader = TextReader(self._key, self._files, text, is_decoder, shares_tokens, settings.answer_only)
        self._steps = self._step_reader(context)
        if settings.max_tokens and settings.max_tokens <= tokenizer.num_special_tokens_to_add():
            raise UserError(f"{self._key}.max_tokens leaves no room beside the model's special tokens. Raise it.")
        if (settings.max_tokens or 0) > self._files.context_length:
            raise UserError(f"{self._key}.max_tokens: the model reads at most {self._files.context_length}. Lower it.")
        if not settings.offload:  # now, so that engines which share the GPU are sized round it
            torch.nn.Module.to(self._classifier.network, self._device)
        log.info("Loaded %s for %s, as %s.", settings.path, self._device, self._key)

    def _step_reader(self, context: RewardContext) -> StepReader | None:
        settings = self._settings
        if not self._files.labels_steps:
            if settings.granularity == "step" or settings.steps != "min" or settings.step_separator:
                raise UserError(f"{self._key}: {settings.path} is no process reward model. Drop the keys about steps.")
            return None
        if self._reader.text not in ("auto", "chat", "joined") or settings.granularity not in ("response", "step"):
            raise UserError(
                f"{self._key}: a process reward model takes text=chat or joined, and granularity=response or step."
            )
        if context.has_episodes:
            raise UserError(f"{self._key}: a process reward model reads one response, not an episode. Give another.")
        separator = settings.step_separator or self._files.input_format.get("step_separator", "\n")
        return StepReader(self._reader.form, separator, settings.max_tokens)

    def _chosen_label(self) -> int:
        labels = {label: int(index) for index, label in (self._files.config.id2label or {}).items()}
        if self._settings.label is None and (len(labels) == 1 or self._files.labels_steps):
            return len(labels) - 1
        if self._settings.label not in labels:
            raise UserError(f"{self._key}.label: choose the one to reward, of {', '.join(labels)}.")
        return labels[self._settings.label]

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Any data will do."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        if self._steps is not None:
            return self._by_steps(responses, self._steps)
        rows, cut = zip(*map(self._fitted, responses), strict=True)
        earlier = list(map(self._earlier_readings, responses, rows, cut))
        scores, is_top = self._scores(
            [*map(ScoreQuery, rows), *(reading for own in earlier for reading in own.values())]
        )
        last = [next(scores) for _ in rows]
        early = [{place: next(scores) for place in own} for own in earlier]
        totals = [value + sum(own.values()) for value, own in zip(last, early, strict=True)]
        return Scores([*totals], {}, self._label_share(is_top[: len(rows)]), self._truncated(cut), early)

    def _by_steps(self, responses: Sequence[Response], steps: StepReader) -> Scores:
        readings, cut = zip(*map(steps.readings, responses), strict=True)
        for response, own in zip(responses, readings, strict=True):
            self._expect_readable(own[-1].ids, response)
        scores, is_top = self._scores([reading for own in readings for reading in own])
        by_step = [[next(scores) for _ in own] for own in readings]
        totals, early = list(map(COMBINATIONS[self._settings.steps], by_step)), None
        if self._settings.granularity == "step":
            tokenizer = self._policys_tokenizer
            assert tokenizer is not None
            totals = list(map(sum, by_step))
            early = [steps.early(response, own, tokenizer) for response, own in zip(responses, by_step, strict=True)]
        columns = {f"reward/{self._name}/steps": by_step}
        return Scores([*totals], columns, self._label_share(is_top), self._truncated(cut), early)

    def _scores(self, readings: Sequence[ScoreQuery]) -> tuple[Iterator[float], list[bool]]:
        """And, if there are several labels, whether the chosen one is the likeliest."""
        torch.nn.Module.to(self._classifier.network, self._device)
        logits = self._classifier.logits(readings, self._settings.micro_batch_tokens)
        if self._settings.offload:
            self._classifier.network.cpu()
        scores, is_top = logits[:, self._label], []
        if logits.shape[1] > 1:
            scores = scores - logits.index_fill(1, torch.tensor(self._label), -torch.inf).logsumexp(1)
            is_top = (logits.argmax(1) == self._label).tolist()
        if not scores.isfinite().all():
            raise UserError(f"{self._key} gave a score that isn't finite. Check its weights, or set precision=fp32.")
        return iter((scores.sigmoid() if self._settings.probability else scores).tolist()), is_top

    def _label_share(self, is_top: Sequence[bool]) -> Metrics:
        return {f"reward/{self._name}/label_share": statistics.fmean(is_top)} if is_top else {}

    def _truncated(self, cut: Sequence[bool]) -> dict[str, int]:
        return {f"reward/{self._name}/truncated": sum(cut)} if self._settings.max_tokens else {}

    def _earlier_readings(self, response: Response, whole: list[int], is_cut: bool) -> dict[int, ScoreQuery]:
        """By the policy's token that ends each segment but the last. A decoder gives them all in the whole's pass."""
        if self._settings.granularity in ("response", "step"):
            return {}
        assert self._policys_tokenizer is not None
        readings = {}
        for beginning in beginnings(response, self._settings.granularity, self._policys_tokenizer):
            ids, _ = self._fitted(beginning)
            shared = shared_length(ids, whole) if self._classifier.scores_every_token and not is_cut else 0
            readings[len(beginning.completion.token_ids) - 1] = (
                ScoreQuery(whole, shared - 1) if shared else ScoreQuery(ids)
            )
        return readings

    def _fitted(self, response: Response) -> tuple[list[int], bool]:
        """The ids to score, and whether their start was cut."""
        ids, limit = self._reader.ids(response), self._settings.max_tokens
        if limit is not None and len(ids) > limit:
            return self._reader.ids(response, limit), True
        self._expect_readable(ids, response)
        return ids, False

    def _expect_readable(self, ids: list[int], response: Response) -> None:
        if not 0 < len(ids) <= self._files.context_length:
            raise UserError(
                f"{self._key} reads 1 to {self._files.context_length} tokens, but got {len(ids)} for "
                f"{response.prompt.origin}.\nSet {self._key}.{'max_tokens to keep the end' if ids else 'text=plain'}."
            )

    def close(self) -> None:
        del self._classifier
