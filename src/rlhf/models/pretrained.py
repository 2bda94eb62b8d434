"""The pretrained model that the `model` settings name: its configuration, tokenizer and weights."""

import copy
import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError, require
from rlhf.images.processor import CONFIG_FILES, Processor
from rlhf.models import lora
from rlhf.models.file_layout import FileLayout, FileNames
from rlhf.models.files import code_args, explain_load_errors, load_tokenizer, locate, model_files
from rlhf.models.multimodal import auto_class, is_multimodal, takes_images, tower_names
from rlhf.models.quantized_files import DequantizedFiles, can_dequantize, method_of, take_quantization
from rlhf.models.saved_adapter import SavedAdapter
from rlhf.models.settings import ModelSettings
from rlhf.models.size import ModelSize
from rlhf.models.vision import FeatureCache
from rlhf.models.weight_files import WeightFiles

# Files of a checkpoint's description, beside those of transformers.
SAVE_DTYPE_FILE = "save_dtype.txt"  # `model.save_dtype`, unless that is fp32
LORA_SETTINGS_FILE = "lora.json"  # a LoRA run's `model` settings, which name the model that it started from
TRUST_FILE = "trust_remote_code.txt"  # it is there if the run trusted the model's own code
VISION_FILE = "vision.txt"  # it is there if the run showed the model images

_PROCESSOR_FILES = [
    f"{kind}_config.json" for kind in ("processor", "preprocessor", "video_preprocessor", "audio_tokenizer")
]
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"

# The key of config.json under which a scorer that was trained here records how its texts are formatted.
INPUT_FORMAT_KEY = "rlhf_reading"


def stated_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    """Returns the type that a model's config.json gives for its weights, if it gives one."""
    stated = (part.dtype for part in (config, config.get_text_config()))
    return next((dtype for dtype in stated if isinstance(dtype, torch.dtype)), None)


def untie(config: PreTrainedConfig) -> None:
    """Records in a configuration that the head and the input embeddings are separate matrices."""
    for part in (config, config.get_text_config()):
        if getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False


def meta_network(
    config: PreTrainedConfig, trust_remote_code: bool, revision: str | None = None, with_vision: bool = False
) -> PreTrainedModel:
    """Builds a model on the meta device, where its weights take no memory. `revision` is that of its own code."""
    kind = auto_class(config, with_vision)
    options = _build_options(config) | code_args(kind, config, trust_remote_code, revision)
    with torch.device("meta"):
        network: PreTrainedModel = kind.from_config(config, **options)
    return network


def _build_options(config: PreTrainedConfig) -> dict[str, Any]:
    # The default attention of older transformers releases silently leaves a soft cap out.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    return {"dtype": torch.float32, "attn_implementation": "eager" if is_capped else None}


class Pretrained:
    """A model's configuration and tokenizer, which are quick to get. Its weights load only when asked for.

    `key` is the group of settings that named the model, such as `model`, and is used in messages. `config` describes
    the model as it is trained, so the files' `quantization_config` is in `quantization` instead.
    """

    def __init__(self, settings: ModelSettings, key: str = "model") -> None:
        self.settings = settings
        self.key = key
        self._base = locate(key, settings.path, settings.revision)
        self.location = self._base.path
        self._explain_errors = partial(explain_load_errors, key, settings.path)
        self._adapters: list[SavedAdapter] = []
        self._merged_towers: dict[str, Tensor] = {}
        self._trusts = settings.trust_remote_code
        with self._explain_errors("configuration"):
            self._find_base()
            self._code_files = self._base.code_files() if self._trusts else []
            self.config = AutoConfig.from_pretrained(**self._base.loading_args(), trust_remote_code=self._trusts)
        self.quantization = take_quantization(self.config)
        if auto_class(self.config) is None:
            raise UserError(f"{key}.path: {settings.path} is a {self.config.model_type}, not a causal language model.")
        if settings.sees_images and not self.can_see_images:
            raise UserError(
                f"{key}.path: {settings.path} can't be shown images, since it has no "
                f"{'processor' if takes_images(self.config) else 'vision tower'}.\n"
                "Give a vision-language model with its processor's files, or set model.vision=false."
            )
        self.feature_cache = FeatureCache(settings.image_cache_gb * 1e9)
        for scorer_key in {INPUT_FORMAT_KEY, "mean", "std", "value_head_prefix"} & vars(self.config).keys():
            delattr(self.config, scorer_key)
        for adapter in self._adapters:
            with self._explain_errors("adapter"):
                base = self.meta_network(copy.deepcopy(self.config))
                self._expect_trained_on(base, adapter)
                self.config.get_text_config().vocab_size = adapter.vocabulary_size(base)
        with self._explain_errors("tokenizer"):
            own = [adapter.files for adapter in self._adapters if adapter.files.find("tokenizer_config.json")]
            self.tokenizer = load_tokenizer([self._base, *own][-1], self._trusts)
        if self.processor is not None:  # a tokenizer's own template may know nothing of images
            self.tokenizer.chat_template = self.processor.chat_template or self.tokenizer.chat_template
            if own and self.tokenizer.get_vocab() != load_tokenizer(self._base, self._trusts).get_vocab():
                raise UserError(
                    f"{key}.path: the adapter {settings.path} adds tokens, which its base's processor doesn't know. "
                    "To show it images, give the merged model with its processor."
                )
        self._own_template = self.tokenizer.chat_template

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Has another process read a model with code of its own anew, since it can't import that code by name."""
        return (Pretrained, (self.settings, self.key)) if self._trusts else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the processor, which can't be pickled and is loaded again where it is needed."""
        return {name: value for name, value in vars(self).items() if name != "processor"}

    def _find_base(self) -> None:
        """Follows a chain of peft adapters to the whole model beneath, into which `load_network` merges them."""
        while file := self._base.find("adapter_config.json"):
            require("peft", "lora", f"{self.key}.path, which is an adapter,")
            if self.settings.lora.quantize:
                raise UserError(f"{self.key}.lora.quantize can't start from an adapter. Give a merged model.")
            adapter = SavedAdapter(self.key, self._base, Path(file))
            is_circular = any(self._base == earlier.files for earlier in self._adapters)
            if is_circular or not adapter.config.get("base_model_name_or_path"):
                raise ValueError(f"{file} names no base model")
            self._adapters.insert(0, adapter)
            self._base = model_files(adapter.config["base_model_name_or_path"], adapter.config.get("revision"))

    def _expect_trained_on(self, base: PreTrainedModel, adapter: SavedAdapter) -> None:
        """Refuses an adapter of the family's other class: Qwen3.5 names its layers anew when it has its tower."""
        if self.settings.vision == "auto" or not takes_images(self.config) or adapter.fits(base):
            return
        sees, config = self.settings.sees_images, copy.deepcopy(self.config)
        if adapter.fits(meta_network(config, self._trusts, self._base.revision, with_vision=not sees)):
            raise UserError(
                f"{self.key}.path: the adapter {adapter.files.path} was trained {'without' if sees else 'with'} the "
                f"vision tower, and this run loads the model {'with' if sees else 'without'} it, under other names.\n"
                f"Give the merged model, such as the run's model/{'' if sees else ', or set model.vision=true'}."
            )

    @property
    def base(self) -> tuple[str, str | None]:
        """The name or folder of the whole model beneath any adapters, and its revision."""
        return self._base.path, self._base.revision

    @property
    def is_an_adapter(self) -> bool:
        return bool(self._adapters)

    @property
    def can_see_images(self) -> bool:
        """Whether the model has a vision tower, and the files of a processor for it."""
        return takes_images(self.config) and any(map(self._base.find, CONFIG_FILES))

    @cached_property
    def processor(self) -> Processor | None:
        """The model's processor, if the run shows it images."""
        if not self.settings.sees_images:
            return None
        with self._explain_errors("processor"):
            arguments = self._base.loading_args() | {"trust_remote_code": self._trusts}
            return Processor.load(self.config, arguments, self.settings.processor_kwargs)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @cached_property
    def size(self) -> ModelSize:
        with self._explain_errors("configuration"):
            network = self.meta_network(copy.deepcopy(self.config))
        return ModelSize.of(network, self.settings.lora, self.settings.vision_use)

    def eos_token_ids(self) -> list[int]:
        """Returns every id that the model's files say ends a reply."""
        holders = [self.tokenizer, self.config.get_text_config()]
        with self._explain_errors("generation settings"):
            if self._base.find(transformers.utils.GENERATION_CONFIG_NAME):
                path, revision = self.base
                holders.append(GenerationConfig.from_pretrained(path, revision=revision or "main"))
        stated = [getattr(holder, "eos_token_id", None) for holder in holders]
        return sorted({i for ids in stated if ids is not None for i in ([ids] if isinstance(ids, int) else ids)})

    def expect_trainable(self) -> None:
        """Refuses quantised files that can neither be dequantised nor be trained on as they are, by QLoRA."""
        is_4_bit = method_of(self.quantization) == "bitsandbytes" and self.quantization.get("load_in_4bit")
        if (
            self.quantization
            and not can_dequantize(self.quantization)
            and not (is_4_bit and self.settings.lora.quantize)
        ):
            qlora = ", or train an adapter on it with model.lora.rank=16 model.lora.quantize=true" if is_4_bit else ""
            raise UserError(
                f"{self.key}.path: {self.settings.path} is quantised by {method_of(self.quantization)}, and only FP8 "
                f"and MXFP4 can be dequantised to train.\nGive the model that it was quantised from{qlora}."
            )

    @property
    def is_quantized(self) -> bool:
        """Whether the linear layers are held in bitsandbytes' packed form, which only transformers can load."""
        return self.settings.lora.quantize or method_of(self.quantization) == "bitsandbytes"

    def load_network(
        self, quantized_on: torch.device | None = None, needs_head: bool = True, like: PreTrainedModel | None = None
    ) -> PreTrainedModel:
        """Loads the weights in fp32 into host memory, or with 4-bit linear layers onto the device `quantized_on`.

        A weight that the files lack is an error, except in the head when `needs_head` is false. `like` is a network on
        the meta device with only the model's first layers, if no more are wanted.
        """
        if method_of(self.quantization) != "bitsandbytes":  # which transformers runs as it is
            self.expect_trainable()
        options = _build_options(self.config) | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        if quantized_on is not None:
            with_tower = self.meta_network(copy.deepcopy(self.config)) if self.settings.sees_images else None
            options |= lora.quantization(quantized_on, with_tower)
        with self._explain_errors("weights"):
            loaded: Any = self._from_pretrained(options, like)
        network: PreTrainedModel = loaded[0]
        absent = [*loaded[1]["missing_keys"], *(name for name, *_ in loaded[1]["mismatched_keys"])]
        if missing := sorted(name for name in absent if needs_head or name.startswith(f"{network.base_model_prefix}.")):
            raise UserError(
                f"{self.key}.path: {self.settings.path} has no weights of the configured size for "
                f"{', '.join(missing[:3])}{' and more' if missing[3:] else ''}, which would be random. "
                "Give a whole causal language model."
            )
        if stated_dtype(self.config) is None:  # `save_description` records it, for model.save_dtype=original
            self.config.dtype = self.weight_files().dtype()
        for adapter in self._adapters:
            with self._explain_errors("adapter"):
                adapter.merge_into(network)
            self._merged_towers = {name: network.get_parameter(name).detach().clone() for name in tower_names(network)}
        # transformers unties a head that the files hold separately, but leaves the configuration as it was.
        if network.get_output_embeddings().weight is not network.get_input_embeddings().weight:
            untie(network.config)
        return network

    def _from_pretrained(self, options: dict[str, Any], like: PreTrainedModel | None) -> Any:
        if like is None and not can_dequantize(self.quantization):
            arguments = self._base.weight_loading_args() | {"trust_remote_code": self._trusts}
            return auto_class(self.config, self.settings.sees_images).from_pretrained(**arguments, **options)
        if like is None:
            config = AutoConfig.from_pretrained(**self._base.loading_args(), trust_remote_code=self._trusts)
            take_quantization(config)  # it is read again, since an adapter may have resized ours
            like = self.meta_network(config)
        files = self.weight_files()
        state_dict = files.state_dict(FileNames(like, files).targets)
        return type(like).from_pretrained(None, config=like.config, state_dict=state_dict, **options)

    def download_weights(self) -> None:
        """Fetches a Hub model's files of weights together. They would otherwise come one by one, as they are read."""
        with self._explain_errors("weights"):
            self._base.weight_loading_args()

    def weight_files(self) -> WeightFiles:
        with self._explain_errors("weights"):
            if can_dequantize(self.quantization):
                return DequantizedFiles(self._base.find, self.quantization)
            return WeightFiles(self._base.find)

    def meta_network(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Builds the model on the meta device, where its weights take no memory."""
        return meta_network(config, self._trusts, self._base.revision, self.settings.sees_images)

    @cached_property
    def layout(self) -> FileLayout | None:
        """The layout of the model's files, which its export repeats. It is None where the export is another model.

        That is so if the files hold bitsandbytes' packed weights, or a text-only classifier or bare body.
        """
        network, has_towers = self.meta_network(copy.deepcopy(self.config)), is_multimodal(self.config)
        is_other_class = bool(self.config.architectures) and type(network).__name__ not in self.config.architectures
        if (is_other_class and not has_towers) or method_of(self.quantization) == "bitsandbytes":
            return None
        with self._explain_errors("weights"):
            if not any(files := self.weight_files()):  # a configuration may give the files a name of its own
                if has_towers:
                    raise ValueError(f"it has no {transformers.utils.SAFE_WEIGHTS_NAME} to carry its towers over from")
                return None
            dtype = stated_dtype(self.config) or torch.float32
            return FileLayout.read(files, network, dtype, self._merged_towers, self.settings.vision_use)

    @cached_property
    def _other_files(self) -> dict[str, bytes]:
        """The processor's files and any trusted code, by name."""
        names = [*_PROCESSOR_FILES] if is_multimodal(self.config) else []
        if names and self.tokenizer.chat_template == self._own_template:  # a processor would prefer it to the run's
            names.append(_PROCESSOR_TEMPLATE_FILE)
        paths = [*map(Path, filter(None, map(self._base.find, names))), *self._code_files]
        return {path.name: path.read_bytes() for path in paths}

    def hold_files(self) -> None:
        """Reads now what checkpoints copy from the model's files, so that those may be moved while the run trains."""
        _ = self.layout, self._other_files

    def save_description(self, eos_token_ids: list[int], folder: Path) -> None:
        """Writes a checkpoint's description: every file that the exported model needs, except for trained weights."""
        self.config.save_pretrained(folder)
        self._generation_config(eos_token_ids).save_pretrained(folder)
        if not self._trusts:  # it would name code that isn't copied
            self.tokenizer.init_kwargs.pop("auto_map", None)
        self.tokenizer.save_pretrained(folder)
        for name, content in self._other_files.items():
            (folder / name).write_bytes(content)
        if self._trusts:
            (folder / TRUST_FILE).write_text("true", encoding="utf-8")
        if self.processor is not None:
            (folder / VISION_FILE).write_text("true", encoding="utf-8")
            if self.settings.processor_kwargs:
                self.processor.save_settings(folder)
        if self.settings.save_dtype != "fp32":
            (folder / SAVE_DTYPE_FILE).write_text(self.settings.save_dtype, encoding="utf-8")
        if self.settings.lora.rank:
            start = self.settings.model_copy(update={"path": self.location}).model_dump(mode="json")
            start["lora"]["version"] = self.settings.lora.version
            (folder / LORA_SETTINGS_FILE).write_text(json.dumps(start, indent=1), encoding="utf-8")
        elif self.layout is not None:
            self.layout.save(folder)

    def _generation_config(self, eos_token_ids: list[int]) -> GenerationConfig:
        """Keeps only the special ids of the original generation settings, since the rest played no part in training."""
        return GenerationConfig(
            eos_token_id=eos_token_ids or None,
            bos_token_id=self.tokenizer.bos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
        )
