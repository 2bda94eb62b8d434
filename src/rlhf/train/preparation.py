"""What a run and its dry run both do before any weights load."""

import logging
import secrets
from contextlib import ExitStack, suppress
from functools import partial

from torch.distributed import PrefixStore
from transformers import AutoModelForImageTextToText

from rlhf.algorithms.base import InferenceSettings
from rlhf.algorithms.inference import ScoreSettings
from rlhf.algorithms.pretraining import PretrainSettings
from rlhf.cluster.rank_info import RankInfo, connect
from rlhf.data.loading import data_has_images
from rlhf.environments.base import EnvironmentSettings
from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.hub import ANSWERS
from rlhf.images.processor import CONFIG_FILES
from rlhf.models.files import explain_load_errors, locate
from rlhf.models.multimodal import auto_class
from rlhf.models.pretrained import LORA_SETTINGS_FILE, VISION_FILE, Pretrained
from rlhf.models.settings import ModelSettings, read_lora_settings
from rlhf.protocols import Ranks
from rlhf.rewards.model import ModelRewardSettings
from rlhf.storage.manifests import DESCRIPTION
from rlhf.storage.run_folder import RunFolder
from rlhf.storage.start_model import start_model
from rlhf.strategies.base import StrategySettings
from rlhf.train.checkpoints import Checkpoints, Position
from rlhf.train.job import Job
from rlhf.train.placement import Placement
from rlhf.train.progress import ProgressDisplay

log = logging.getLogger(__name__)


def build_context(
    job: Job,
    strategy: StrategySettings,
    ranks: Ranks,
    progress: ProgressDisplay,
    folder: RunFolder,
    cleanup: ExitStack,
    generator: GeneratorSettings | None = None,
) -> Placement:
    """Gathers what an algorithm is given. A dry run chooses the `generator`, for the hardware that it assumes."""
    return Placement(
        model=job.model,
        data=job.data,
        rewards=job.reward,
        generator=generator or ranks.each(lambda: job.generator.chosen(ranks.device)),
        environment=job.environment,
        deterministic=job.deterministic,
        evaluation=job.eval,
        ranks=ranks,
        strategy=strategy.build(ranks, job.optimizer),
        compute_dtype=strategy.compute_dtype(ranks.device),
        progress=progress,
        batch_size=job.train.batch_size,
        planner=job.train.planner(ranks, strategy.ranks_per_sequence),
        seed=job.seed,
        sample_groups=job.train.sample_groups,
        keep_round=folder.keep_round,
        job=job,
        cleanup=cleanup,
    )


def with_resolved_model(job: Job, folder: RunFolder, ranks: Ranks) -> Job:
    """Completes the `model` settings with what follows from the data and from checkpoints. All ranks call this."""
    if start := ranks.first(partial(start_model, job.model.path, folder, job.dry_run)):
        ranks.each(partial(folder.wait_for, start.folder.exists))
        job = job.starting_from(start)
    return job.model_copy(update={"model": ranks.first(partial(_resolved_model, job, folder))})


def _resolved_model(job: Job, folder: RunFolder) -> ModelSettings:
    model = _with_saved_lora_version(job.model, folder)
    return model if model.vision != "auto" else model.model_copy(update={"vision": _needs_vision(job, folder)})


def _needs_vision(job: Job, folder: RunFolder) -> bool:
    """Resolves `model.vision=auto`. A run that resumes loads the same parts of the model as it did before."""
    if saved := list(folder.checkpoints.glob(f"step-*[0-9]/{DESCRIPTION}")):
        return any((each / VISION_FILE).exists() for each in saved)
    if isinstance(job.algorithm, PretrainSettings):
        return False
    if isinstance(job.algorithm, ScoreSettings) and not job.algorithm.tokenize:  # it needs no model
        with suppress(UserError):
            return data_has_images(job.data, job.environment) and _vision_model(job.model) is not None
        return False
    if (pretrained := _vision_model(job.model)) is None:
        return False
    is_for_episodes = isinstance(job.environment, EnvironmentSettings) and _is_made_for_images(pretrained)
    skips_train = isinstance(job.algorithm, InferenceSettings) and job.algorithm.evaluates and not job.data.holdout
    data = job.data.model_copy(update={"train": []}) if skips_train else job.data
    return is_for_episodes or data_has_images(data, job.environment)


def _vision_model(settings: ModelSettings) -> Pretrained | None:
    """Returns the model if it can see images. Most are told by their files, which saves loading a tokenizer twice."""
    files = locate("model", settings.path, settings.revision)
    with explain_load_errors("model", settings.path, "configuration"):
        if not any(map(files.find, (*CONFIG_FILES, "adapter_config.json"))):
            return None
    return pretrained if (pretrained := Pretrained(settings)).can_see_images else None


def _is_made_for_images(pretrained: Pretrained) -> bool:
    """Tells whether a model has no class for text alone and a processor that loads."""
    if auto_class(pretrained.config) is not AutoModelForImageTextToText:
        return False
    with suppress(UserError):
        return Pretrained(pretrained.settings.model_copy(update={"vision": True})).processor is not None
    return False


def _with_saved_lora_version(model: ModelSettings, folder: RunFolder) -> ModelSettings:
    """Returns the settings with the LoRA version of the folder's checkpoints, so that the same weights are adapted."""
    for file in folder.checkpoints.glob(f"step-*[0-9]/{DESCRIPTION}/{LORA_SETTINGS_FILE}"):
        with suppress(OSError, ValueError, KeyError, TypeError):  # `resume_point` reports a damaged checkpoint
            lora = model.lora.model_copy(update={"version": read_lora_settings(file).lora.version})
            if lora != model.lora:
                log.info("This run began under an earlier release, so LoRA adapts only linear layers, as it did there.")
            return model.model_copy(update={"lora": lora})
    return model


def resume_point(job: Job, steps: int, folder: RunFolder, checkpoints: Checkpoints) -> Position | None:
    """Returns where the run goes on from, or None for a new run. All ranks must call it, and it changes no file."""
    position = checkpoints.latest()
    checkpoints.ranks.first(lambda: _expect_to_go_on(job, steps, folder, position))
    return position


def _expect_to_go_on(job: Job, steps: int, folder: RunFolder, position: Position | None) -> None:
    if folder.progress.exists() and folder.outputs.exists():
        raise UserError(f"output_dir: {folder.path} holds the outputs of generate or score. Give a new folder.")
    if position is None:
        if folder.model.exists():
            raise UserError(f"output_dir: {folder.path} holds a trained model, but no checkpoint. Give a new folder.")
        return
    if position.step > steps:
        raise UserError(
            f"{folder.path} is at step {position.step}, past {steps}. Raise train.steps, or give a new output_dir."
        )
    if steps != position.planned_steps and job.optimizer.schedule != "constant":
        log.warning(
            "The %s schedule is recomputed for %d steps, not %d.", job.optimizer.schedule, steps, position.planned_steps
        )


def share_hub_answers(job: Job, ranks: Ranks) -> None:
    """Forgets an earlier run's answers, so that each run of a sweep or a notebook asks anew. All ranks call this."""
    store = None
    if ranks.size > 1 and (rank_info := RankInfo.from_environment()):
        store = PrefixStore(f"hub/{ranks.first(secrets.token_hex)}", connect(rank_info).store)
    ANSWERS.start_run(store)

    def locate_reward_models() -> None:
        """Asks the Hub about reward models here, so that workers which load them elsewhere get the same answers."""
        for name, entry in job.reward.items():
            if isinstance(entry, ModelRewardSettings):
                locate(f"reward.{name}", entry.path, entry.revision)

    ranks.each(locate_reward_models)
