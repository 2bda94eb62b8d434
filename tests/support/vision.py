"""Tiny random vision-language models with their families' real processors, pictures for them, and a plain oracle."""

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from support import tiny

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_TEXT = tiny._SIZES | {"max_position_embeddings": 512}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_SMOLVLM_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SMOLVLM_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

FAMILIES = ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3"]


def _without_video(kind):
    """The processor's class, taking None for its video processor, which would need torchvision."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def _tokenizer(tokens):
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": [*tiny.SPECIALS[3:], "<|system|>", "<|tool|>", *tokens]})
    return tokenizer


def _with_named_tokens(named):
    tokenizer = _tokenizer(named.values())
    tokenizer._set_model_specific_special_tokens(named)
    tokenizer.init_kwargs |= named
    return tokenizer


def _smolvlm():
    """An image is cut into tiles, with other tokens between them."""
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    template = _TEMPLATE.replace("IMAGE", "<image>")
    processor = transformers.Idefics3Processor(images, _tokenizer(_SMOLVLM_TOKENS), 4, template)
    settings = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP, "scale_factor": 2}
    return "idefics3", settings | {"image_token_id": processor.image_token_id, "pad_token_id": None}, processor


def _qwen(model_type, text, tower):
    """Positions depend on an image's shape."""
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1024})
    template, tokenizer = (
        _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
        _with_named_tokens(_QWEN_TOKENS),
    )
    processor = _without_video(transformers.Qwen3VLProcessor)(images, tokenizer, None, template)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    return model_type, {"text_config": text, "vision_config": _QWEN_TOWER | tower, **ids}, processor


def _gemma3():
    """An image's tokens see each other. It has more of them than the window is long."""
    images, tokenizer = (
        transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        _with_named_tokens(_GEMMA_TOKENS),
    )
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # which merge with those round an image
    processor = transformers.Gemma3Processor(images, tokenizer, _TEMPLATE.replace("IMAGE", "<start_of_image>"), 16)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()}
    text = _TEXT | tiny._MIXED | {"head_dim": 8, "query_pre_attn_scalar": 8}
    settings = {"text_config": text, "vision_config": _SIGLIP | {"image_size": 32, "vision_use_head": False}}
    return "gemma3", settings | ids | {"mm_tokens_per_image": 16, "initializer_range": 0.2}, processor


_BUILDERS = {
    "smolvlm": _smolvlm,
    "qwen3_vl": lambda: _qwen(
        "qwen3_vl", _TEXT | {"head_dim": 16, "rope_parameters": _MROPE}, {"deepstack_visual_indexes": [0, 1]}
    ),
    "qwen3_5": lambda: _qwen(
        "qwen3_5",
        tiny._DELTA_RULE | _TEXT | {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}},
        {},
    ),
    "gemma3": _gemma3,
}


def save(family, folder, seed=0, **text_changes):
    model_type, settings, processor = _BUILDERS[family]()
    ids = {"vocab_size": len(processor.tokenizer), "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    if "out_hidden_size" in settings["vision_config"]:
        settings["vision_config"]["out_hidden_size"] = text_changes.get("hidden_size", _TEXT["hidden_size"])
    settings["text_config"] = settings["text_config"] | ids | {"pad_token_id": None} | text_changes
    torch.manual_seed(seed)
    built = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings))
    for name, weight in built.named_parameters():
        if name.endswith(("bias", "mm_input_projection_weight")):
            torch.nn.init.normal_(weight, std=0.2)
    built.save_pretrained(folder)
    vars(processor).pop("video_processor", None)
    if hasattr(processor, "video_token"):
        processor.image_processor.save_pretrained(folder)
        processor.tokenizer.chat_template = processor.chat_template
        processor.tokenizer.save_pretrained(folder)
    else:
        processor.save_pretrained(folder)
    return folder


def network(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


def processor(folder):
    """The folder's own processor."""
    if not AutoConfig.from_pretrained(folder).model_type.startswith("qwen"):
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    images, tokenizer = AutoImageProcessor.from_pretrained(folder, backend="pil"), AutoTokenizer.from_pretrained(folder)
    return _without_video(transformers.Qwen3VLProcessor)(images, tokenizer, None, tokenizer.chat_template)


def picture(seed, size=None):
    """Noise. Seeds 0 and 1 have one size, and so the same tokens."""
    width, height = size or [(32, 24), (32, 24), (16, 40), (24, 24)][seed % 4]
    return PIL.Image.fromarray(np.random.RandomState(seed).randint(256, size=(height, width, 3), dtype=np.uint8))


def write_pictures(folder, count=4):
    """Writes 0.png and on."""
    for seed in range(count):
        picture(seed).save(folder / f"{seed}.png")


# Prompts with no image, one and two. The second and the third differ only in their image.
PROMPTS = [
    {"prompt": "Just words here.", "images": []},
    {"prompt": "Look at this: <image> What is it?", "images": ["0.png"]},
    {"prompt": "Look at this: <image> What is it?", "images": ["1.png"]},
    {"prompt": "Look at this: <image> and <image>?", "images": ["0.png", "2.png"]},
    {"prompt": "No place is marked.", "images": ["3.png"]},
    {"prompt": "Look at this: nothing.", "images": []},
]


def inputs(processor, question, pictures):
    """What plain transformers makes of a question. Pictures go at its tags, or else before it."""
    first, *rest = (question if "<image>" in question else "<image>" * len(pictures) + question).split("<image>")
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    images = {"images": [list(pictures)]} if pictures else {}
    return dict(processor(text=[text], **images, add_special_tokens=False, return_tensors="pt"))


def logprobs(network, inputs, token_ids, temperature=1.0):
    """The log-probs of tokens that follow a prompt's inputs, from one pass of the model's own code."""
    added, length = torch.tensor([token_ids]), inputs["input_ids"].shape[1]
    # The model would take a sampled placeholder for a part of an image, so only the embeddings are given it.
    whole = torch.cat([inputs["input_ids"], added], 1)
    given = {name: value for name, value in inputs.items() if name != "attention_mask"}
    given["input_ids"] = torch.cat([inputs["input_ids"], torch.zeros_like(added)], 1)
    for name in {"token_type_ids", "mm_token_type_ids"} & given.keys():
        given[name] = torch.cat([given[name], torch.zeros_like(added)], 1)
    with network.get_input_embeddings().register_forward_pre_hook(lambda *_: whole):
        logits = network(**given, use_cache=False).logits[0, length - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(token_ids)), token_ids]
