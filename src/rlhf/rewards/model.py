"""`reward=model`: scores responses with a reward model, a classifier or a process reward model."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from rlhf.errors import UserError
from rlhf.kernels.backends import dtype_of, has_bf16
from rlhf.models.classifier import ClassifierFiles, ScoreQuery
from rlhf.rewards.base import BaseReward, RewardContext, RewardSettings
from rlhf.rewards.model_inputs.segments import Granularity, segment_prefixes
from rlhf.rewards.model_inputs.steps import STEP_AGGREGATIONS, StepAggregation, StepEncoder
from rlhf.rewards.model_inputs.texts import TextEncoder, TextFormat
from rlhf.types import Response, Scores, StepInfo, shared_length

log = logging.getLogger(__name__)


class ModelRewardSettings(RewardSettings):
    """The keys of `reward=model`."""

    operational = frozenset({"precision", "micro_batch_tokens", "offload"})
    is_cheap = False
    loads_model = True

    path: str
    revision: str | None
    label: str | None
    probability: bool
    text: TextFormat
    max_tokens: PositiveInt | None
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch_tokens: PositiveInt
    offload: bool
    granularity: Granularity | Literal["step"]
    standardize: bool | Literal["auto"] = "auto"
    steps: StepAggregation = "min"
    step_separator: Annotated[str, Field(min_length=1)] | None = None
    answer_only: bool = False
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.granularity != "response" and (self.clip or self.normalize):
            raise UserError(f"A reward with granularity={self.granularity} can't be clipped or normalised. Set weight.")
        if self.steps == "product" and not self.probability:
            raise UserError("A reward with steps=product multiplies probabilities. Set its probability=true.")
        return self

    def build(self, name: str, context: RewardContext) -> "ModelReward":
        return ModelReward(name, self, context)


class ModelReward(BaseReward):
    """A frozen model that scores responses. Each process that scores holds a whole copy of it."""

    def __init__(self, name: str, settings: ModelRewardSettings, context: RewardContext) -> None:
        self._name, self._key, self._settings, self._device = name, f"reward.{name}", settings, context.device
        self._files = ClassifierFiles(self._key, settings.path, settings.revision, settings.trust_remote_code)
        tokenizer, self._policy_tokenizer = self._files.tokenizer, context.tokenizer
        if settings.granularity != "response":
            context.require_token_limit(name)
            if context.has_episodes:
                raise UserError(f"{self._key}.granularity: an episode is scored as a whole. Choose response.")
        if settings.standardize is True and not self._files.has_statistics:
            raise UserError(f"{self._key}.standardize: {settings.path} stores no mean and std. Use normalize=true.")
        is_standardized = self._files.has_custom_head if settings.standardize == "auto" else settings.standardize
        self._classifier = self._files.load(dtype_of(settings.precision, has_bf16(self._device)), is_standardized)
        self._label = self._label_index()
        self._has_warned = False
        text = self._files.input_format.get("text", "auto") if settings.text == "auto" else settings.text
        shares_vocabulary = bool(context.tokenizer and context.tokenizer.get_vocab() == tokenizer.get_vocab())
        reads_tokens = text == "transcript" or settings.granularity != "response" or self._files.labels_steps
        if settings.answer_only and reads_tokens:
            raise UserError(
                f"{self._key}.answer_only leaves out the reasoning, which a transcript, segments and steps are made "
                "of. Drop it, or choose text=chat and granularity=response with a model that scores whole responses."
            )
        is_decoder = self._classifier.scores_every_token
        self._encoder = TextEncoder(self._key, self._files, text, is_decoder, shares_vocabulary, settings.answer_only)
        self._step_encoder = self._build_step_encoder(context)
        if settings.max_tokens and settings.max_tokens <= tokenizer.num_special_tokens_to_add():
            raise UserError(f"{self._key}.max_tokens leaves no room beside the model's special tokens. Raise it.")
        if (settings.max_tokens or 0) > self._files.context_length:
            raise UserError(f"{self._key}.max_tokens: the model reads at most {self._files.context_length}. Lower it.")
        if not settings.offload:  # moved now, so that engines on the same GPU see how much memory is left
            torch.nn.Module.to(self._classifier.network, self._device)
        log.info("Loaded %s for %s, as %s.", settings.path, self._device, self._key)

    def _build_step_encoder(self, context: RewardContext) -> StepEncoder | None:
        """Returns the encoder for a process reward model, or None for any other model."""
        settings = self._settings
        if not self._files.labels_steps:
            if settings.granularity == "step" or settings.steps != "min" or settings.step_separator:
                raise UserError(f"{self._key}: {settings.path} is no process reward model. Drop the keys about steps.")
            return None
        if self._encoder.text not in ("auto", "chat", "joined") or settings.granularity not in ("response", "step"):
            raise UserError(
                f"{self._key}: a process reward model takes text=chat or joined, and granularity=response or step."
            )
        if context.has_episodes:
            raise UserError(f"{self._key}: a process reward model reads one response, not an episode. Give another.")
        separator = settings.step_separator or self._files.input_format.get("step_separator", "\n")
        return StepEncoder(self._encoder.form, separator, settings.max_tokens)

    def _label_index(self) -> int:
        """Returns the index of the output to reward. `label` may be unset for one output or a process reward model."""
        labels = {label: int(index) for index, label in (self._files.config.id2label or {}).items()}
        if self._settings.label is None and (len(labels) == 1 or self._files.labels_steps):
            return len(labels) - 1
        if self._settings.label not in labels:
            raise UserError(f"{self._key}.label: choose the one to reward, of {', '.join(labels)}.")
        return labels[self._settings.label]

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        """Scores each whole response. With a finer `granularity`, the score after each earlier segment is added."""
        self._warn_of_unseen_images(responses)
        if self._step_encoder is not None:
            return self._score_steps(responses, self._step_encoder)
        rows, truncated = zip(*map(self._encode, responses), strict=True)
        segments = list(map(self._segment_queries, responses, rows, truncated))
        segment_queries = [query for by_position in segments for query in by_position.values()]
        scores, is_top = self._run_model([*rows, *segment_queries])
        final = [next(scores) for _ in rows]
        early = [{position: next(scores) for position in by_position} for by_position in segments]
        totals = [value + sum(by_position.values()) for value, by_position in zip(final, early, strict=True)]
        return self._with_label_share(
            Scores([*totals], {}, {}, self._truncation_count(truncated), early), is_top[: len(rows)]
        )

    def _warn_of_unseen_images(self, responses: Sequence[Response]) -> None:
        if self._has_warned or not any(image.fault is None for each in responses for image in each.images):
            return
        self._has_warned = True
        if cause := "its text is the response" if self._encoder.text == "response" else self._files.no_processor_cause:
            log.warning("%s can't see the images, and scores the text alone: %s.", self._key, cause)

    def _score_steps(self, responses: Sequence[Response], steps: StepEncoder) -> Scores:
        """Scores each step with a process reward model, and aggregates the steps of each response."""
        queries, truncated = zip(*map(steps.queries, responses), strict=True)
        for response, per_step in zip(responses, queries, strict=True):
            self._check_length(per_step[-1].ids, response)
        scores, is_top = self._run_model([query for per_step in queries for query in per_step])
        by_step = [[next(scores) for _ in per_step] for per_step in queries]
        totals, early = list(map(STEP_AGGREGATIONS[self._settings.steps], by_step)), None
        if self._settings.granularity == "step":
            tokenizer = self._policy_tokenizer
            assert tokenizer is not None
            totals = list(map(sum, by_step))
            early = [
                steps.early_rewards(response, per_step, tokenizer)
                for response, per_step in zip(responses, by_step, strict=True)
            ]
        columns = {f"reward/{self._name}/steps": by_step}
        return self._with_label_share(Scores([*totals], columns, {}, self._truncation_count(truncated), early), is_top)

    def _run_model(self, queries: Sequence[ScoreQuery]) -> tuple[Iterator[float], list[bool]]:
        """Returns a score for each query, and whether the rewarded label is its likeliest.

        With several labels a score is that label's log-odds. With one it is the output itself, and the list is empty.
        """
        torch.nn.Module.to(self._classifier.network, self._device)
        logits = self._classifier.logits(queries, self._settings.micro_batch_tokens)
        if self._settings.offload:
            self._classifier.network.cpu()
        scores, is_top = logits[:, self._label], []
        if logits.shape[1] > 1:
            scores = scores - logits.index_fill(1, torch.tensor(self._label), -torch.inf).logsumexp(1)
            is_top = (logits.argmax(1) == self._label).tolist()
        if not scores.isfinite().all():
            raise UserError(f"{self._key} gave a score that isn't finite. Check its weights, or set precision=fp32.")
        return iter((scores.sigmoid() if self._settings.probability else scores).tolist()), is_top

    def _with_label_share(self, scores: Scores, is_top: Sequence[bool]) -> Scores:
        """Adds how often the label is the likeliest. A share of steps has no term for each response."""
        name = f"reward/{self._name}/label_share"
        terms = {name: list[float | None](is_top)} if self._step_encoder is None else {}
        return replace(scores, metrics={name: statistics.fmean(is_top)}, terms=terms) if is_top else scores

    def _truncation_count(self, truncated: Sequence[bool]) -> dict[str, int]:
        return {f"reward/{self._name}/truncated": sum(truncated)} if self._settings.max_tokens else {}

    def _segment_queries(self, response: Response, whole: ScoreQuery, is_truncated: bool) -> dict[int, ScoreQuery]:
        """Returns what to score for each segment but the last, by the position of the policy's token that ends it.

        A decoder scores every token, so a segment is read from the pass over the whole response where it can be.
        """
        if self._settings.granularity in ("response", "step"):
            return {}
        assert self._policy_tokenizer is not None
        queries = {}
        for prefix in segment_prefixes(response, self._settings.granularity, self._policy_tokenizer):
            own, _ = self._encode(prefix)
            shared = (
                shared_length(own.ids, whole.ids) if self._classifier.scores_every_token and not is_truncated else 0
            )
            queries[len(prefix.completion.token_ids) - 1] = whole._replace(position=shared - 1) if shared else own
        return queries

    def _encode(self, response: Response) -> tuple[ScoreQuery, bool]:
        """Returns what to score, and whether `max_tokens` cut off its start."""
        ids, images, limit = self._encoder.encode(response), self._encoder.images(response), self._settings.max_tokens
        if limit is not None and len(ids) > limit:
            return ScoreQuery(self._encoder.encode(response, limit), images=images), True
        self._check_length(ids, response)
        return ScoreQuery(ids, images=images), False

    def _check_length(self, ids: list[int], response: Response) -> None:
        if not 0 < len(ids) <= self._files.context_length:
            raise UserError(
                f"{self._key} reads 1 to {self._files.context_length} tokens, but got {len(ids)} for "
                f"{response.prompt.origin}.\nSet {self._key}.{'max_tokens to keep the end' if ids else 'text=plain'}."
            )

    def close(self) -> None:
        del self._classifier
