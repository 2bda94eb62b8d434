"""GRPO and its kin. Each is a YAML file that picks an advantage, a surrogate loss and a reduction."""

import logging
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlhf.algorithms.averaging import MovingAverage
from rlhf.algorithms.base import AVERAGE, Algorithm, AlgorithmSettings, Requirements, RunContext, TrainingStart
from rlhf.algorithms.extra_models import ReferenceSettings
from rlhf.algorithms.kl import KLController, KLSettings
from rlhf.algorithms.online import gap_check, rollout_source
from rlhf.algorithms.pretraining import MixedPretraining
from rlhf.annotators.advantages import Advantages, ConstantGroups
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.errors import UserError
from rlhf.models.micro_batches import branches_to_compute
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.advantages import ADVANTAGES, AdvantageEstimator
from rlhf.objectives.corrections import CORRECTIONS
from rlhf.objectives.kl import ESTIMATORS, KLTerm
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.objectives.policy_losses import POLICY_LOSSES, LossOptions, PolicyLoss
from rlhf.objectives.reductions import REDUCTIONS, Reduction
from rlhf.objectives.user_terms import UserAdvantage, UserLoss
from rlhf.protocols import Annotator, Learner, StepCallback
from rlhf.rollout.curriculum import Curriculum, CurriculumSettings
from rlhf.rollout.source import RolloutSource
from rlhf.settings import NameIn
from rlhf.types import Metrics

log = logging.getLogger(__name__)

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class PolicyGradientSettings(AlgorithmSettings[RolloutSource]):
    """The `algorithm` keys of GRPO (arXiv:2402.03300) and of every variant of it."""

    # True for a subclass that adds advantages of its own, which it computes from the log-probs before the update.
    learns_without_reward: ClassVar[bool] = False

    group_size: PositiveInt
    resample_rounds: NonNegativeInt = 0
    curriculum: CurriculumSettings = CurriculumSettings()
    penalize_overlong: bool = False
    advantage: Annotated[str, NameIn(ADVANTAGES, or_code=True)] = "standardised"
    gamma: UnitInterval = 1.0
    whiten: bool = False
    loss: Annotated[str, NameIn(POLICY_LOSSES, or_code=True)] = "ppo"
    clip_low: UnitInterval
    clip_high: NonNegativeFloat
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    entropy_coef: NonNegativeFloat = 0.0
    reduction: Annotated[str, NameIn(REDUCTIONS)] = "tokens"
    update_epochs: PositiveInt
    mini_batches: PositiveInt
    max_update_kl: PositiveFloat | None = None
    max_staleness: NonNegativeInt = 0
    correction: Annotated[str, NameIn(CORRECTIONS)] = "none"
    correction_range: tuple[UnitInterval, Annotated[float, Field(ge=1)]] = (0.5, 5.0)
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    kl: KLSettings
    reference: ReferenceSettings
    pretrain: MixedPretraining = MixedPretraining()

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if not self.learns_without_reward:
            self._expect_a_group()
        if self.loss not in POLICY_LOSSES and self.dual_clip is not None:
            raise UserError("algorithm.dual_clip would go unused: your own algorithm.loss does any clipping.")
        if self.loss == "cispo" and self.dual_clip is not None:
            raise UserError("algorithm.dual_clip would go unused: algorithm.loss=cispo caps every ratio already.")
        if self.max_update_kl is not None and self.update_epochs == 1:
            raise UserError("algorithm.max_update_kl skips later epochs. Set algorithm.update_epochs above 1.")
        return self

    def _expect_a_group(self) -> None:
        compares = self.advantage in ADVANTAGES and ADVANTAGES[self.advantage].compares_responses
        if self.group_size < 2 and (compares or self.resample_rounds or self.curriculum.is_on):
            other = "resample_rounds" if self.resample_rounds else "curriculum"
            key = f"advantage={self.advantage}" if compares else other
            raise UserError(
                f"algorithm.group_size=1: algorithm.{key} compares the responses to one prompt, so it needs at least 2."
            )

    def _estimator(self) -> AdvantageEstimator:
        if self.advantage in ADVANTAGES:
            return ADVANTAGES[self.advantage]
        return AdvantageEstimator(UserAdvantage(self.advantage), compares_responses=self._gae_lambda is None)

    def _policy_loss(self) -> PolicyLoss:
        return POLICY_LOSSES.get(self.loss) or UserLoss(self.loss, has_reference=bool(self.kl.coef))

    @property
    def roles(self) -> list[str]:
        return ["reference"] * bool(self.kl.coef) + ["reward"] * (not self.is_asynchronous)

    @property
    def is_asynchronous(self) -> bool:
        return self.max_staleness > 0

    def requirements(self, policy: Pretrained) -> Requirements:
        return replace(
            self.reference.requirements(policy, bool(self.kl.coef)),
            has_average=self.ema_decay is not None,
            mini_batches=self.mini_batches,
            splits_groups=True,
            documents=self.pretrain.batch_size,
        )

    def source(self, context: RunContext) -> RolloutSource:
        if self.mini_batches > (responses := context.batch_size * self.group_size):
            raise UserError(f"algorithm.mini_batches: a step has only {responses} responses to share out. Lower it.")
        if not self.kl.coef and self.reference.path is not None:
            raise UserError("algorithm.reference.path would go unused. Set algorithm.kl.coef above 0, or drop it.")
        if context.rewards:
            self._expect_a_group()
        elif self.curriculum.is_on:
            raise UserError("algorithm.curriculum goes by rewards, and this run has none. Drop it, or choose a reward.")
        self._estimator(), self._policy_loss()  # which refuses a function that can't be called
        requirements = self.requirements(context.pretrained)
        source = rollout_source(
            context,
            requirements,
            self.group_size,
            self.resample_rounds,
            self.penalize_overlong,
            self.max_staleness,
            needs_reward=not self.learns_without_reward,
        )
        source.documents = self.pretrain.documents(context)
        if self.curriculum.is_on:
            rows = len(source.prompts.train)
            source.curriculum = Curriculum(self.curriculum, rows, context.batch_size, context.seed, context.ranks)
        return source

    def build(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        policy = start.policy
        callbacks: dict[str, StepCallback] = {}
        kl = KLTerm(ESTIMATORS[self.kl.estimator], lambda: self.kl.coef) if self.kl.coef else None
        if self.kl.controller != "fixed":
            callbacks["kl"] = controller = KLController(self.kl, context.ranks)
            kl = KLTerm(ESTIMATORS[self.kl.estimator], controller.coef)
        if self.ema_decay is not None:
            callbacks[AVERAGE] = MovingAverage(policy, self.ema_decay)
        if start.source.curriculum is not None:
            callbacks["curriculum"] = start.source.curriculum
            if start.steps <= start.source.order.steps_per_epoch and not self.resample_rounds:
                log.warning("algorithm.curriculum acts from the second epoch on. Raise train.epochs or train.steps.")
        in_loss, in_reward = (kl, None) if self.kl.placement == "loss" else (None, kl)
        objective = PolicyGradient(
            temperature=context.generator.temperature,
            on_policy=self.update_epochs == self.mini_batches == 1,
            loss=self._policy_loss(),
            options=LossOptions(**{option.name: getattr(self, option.name) for option in fields(LossOptions)}),
            reduction=Reduction(REDUCTIONS[self.reduction], context.generator.max_new_tokens),
            correction=CORRECTIONS[self.correction],
            correction_range=self.correction_range,
            kl=in_loss,
            entropy_coef=self.entropy_coef,
        )
        return Algorithm(
            annotators=self._annotators(context, policy, objective, in_reward),
            objective=objective,
            update_epochs=self.update_epochs,
            mini_batches=self.mini_batches,
            should_stop_early=None if self.max_update_kl is None else self._should_stop_early,
            check=gap_check(context, start.source.sampler, self.is_asynchronous),
            auxiliary_losses=self.pretrain.auxiliary_losses(context, start.source),
            callbacks=callbacks,
        )

    def _annotators(
        self, context: RunContext, policy: Learner, objective: PolicyGradient, kl: KLTerm | None
    ) -> list[Annotator]:
        """Returns the annotators in the order in which they run. `kl` is given if it is taken from the reward."""
        annotators: list[Annotator] = [ConstantGroups(context.ranks)] if self.group_size > 1 and context.rewards else []
        if self.kl.coef:
            annotators.append(self.reference.annotator(context, policy, objective.temperature))
        advantages = Advantages(self._estimator(), self.gamma, self._gae_lambda, self.whiten, kl, context.ranks)
        old = self._old_outputs(context, policy)
        if kl or self.heads == "both" or self.learns_without_reward:  # the advantages depend on the policy's outputs
            return [*annotators, old, advantages]
        if objective.on_policy:
            return [*annotators, advantages]
        if context.pretrained.settings.balance_loss_coef:  # the update computes every branch
            return [*annotators, advantages, old]
        return [*annotators, advantages, replace(old, chosen=partial(branches_to_compute, objective, context.ranks))]

    def _old_outputs(self, context: RunContext, policy: Learner) -> ModelOutputs:
        stored = {"old_logprobs": "logprobs"} | ({"old_values": "values"} if self.heads == "both" else {})
        return ModelOutputs(context.runner(policy), stored, context.progress, context.generator.temperature)

    @property
    def _gae_lambda(self) -> float | None:
        return None

    def _should_stop_early(self, epoch: Metrics) -> bool:
        return self.max_update_kl is not None and (epoch.get("update_kl") or 0) > self.max_update_kl
