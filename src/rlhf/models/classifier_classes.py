"""Finds the class of a family's classifier, and makes one for a vision-language family that transformers gives none."""

from functools import cache
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, modeling_layers

from rlhf.models.multimodal import takes_images


def has_classifier(config: PreTrainedConfig, is_by_token: bool) -> bool:
    return _is_in_transformers(config, is_by_token) or _body_with_towers(config) is not None


def classifier_class(config: PreTrainedConfig, is_by_token: bool) -> Any:
    """Returns a class with `from_config` and `from_pretrained`, for a sequence classifier or a token classifier."""
    task = "ForTokenClassification" if is_by_token else "ForSequenceClassification"
    if _is_in_transformers(config, is_by_token) or (body := _body_with_towers(config)) is None:
        return getattr(transformers, f"AutoModel{task}")
    return _generic_classifier(body, task)


def _is_in_transformers(config: PreTrainedConfig, is_by_token: bool) -> bool:
    kind = "TOKEN" if is_by_token else "SEQUENCE"
    return type(config) in getattr(transformers, f"MODEL_FOR_{kind}_CLASSIFICATION_MAPPING")


def _body_with_towers(config: PreTrainedConfig) -> Any:
    """Returns the class that is all of a vision-language model but its head, if the family has one."""
    if not (takes_images(config) and type(config) in transformers.MODEL_MAPPING):
        return None
    body: Any = transformers.MODEL_MAPPING[type(config)]
    return None if body.can_generate() else body


@cache
def _generic_classifier(body: type[PreTrainedModel], task: str) -> type:
    """Makes the class as transformers makes those that it has: the body as `model`, and a linear head as `score`."""
    family = next(base for base in body.__mro__ if base.__name__.endswith("PreTrainedModel"))
    members = {
        "__module__": body.__module__,
        "from_config": classmethod(vars(PreTrainedModel)["_from_config"].__func__),
    }
    return type(
        body.__name__.removesuffix("Model") + task, (getattr(modeling_layers, f"Generic{task}"), family), members
    )
