"""TRL's side of the counting benchmark: python counting_trl.py ROWS.jsonl RESULT.json STEPS MICRO_BATCH"""

import json
import sys
from pathlib import Path
from typing import Any

import workloads
from datasets import Dataset
from PIL import Image
from side_trl import Stopwatch, settings
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOTrainer

# As in recipes/counting.yaml.
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS, MAX_NEW_TOKENS, TEMPERATURE, LEARNING_RATE = 8, 4, 1.5, 1e-5


def correct(completions: list[list[dict[str, Any]]], label: list[int], **_: Any) -> list[float]:
    pairs = zip(completions, label, strict=True)
    return [float(reply[0]["content"].strip(" .") == str(count)) for reply, count in pairs]


def main(rows: Path, result: Path, steps: int, micro_batch: int) -> None:
    model, stopwatch = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32"), Stopwatch()
    for frozen in (model.model.vision_model, model.model.connector):
        frozen.requires_grad_(False)
    args = settings(
        result.with_suffix(""),
        steps,
        micro_batch,
        PROMPTS,
        max_completion_length=MAX_NEW_TOKENS,
        temperature=TEMPERATURE,
        learning_rate=LEARNING_RATE,
    )
    examples = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "image": Image.open(rows.parent / row["images"]),
            "label": row["label"],
        }
        for row in map(json.loads, rows.read_text().splitlines())
    ]
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, padding_side="left")
    GRPOTrainer(
        model, correct, args, Dataset.from_list(examples), processing_class=processor, callbacks=[stopwatch]
    ).train()
    workloads.write_result(result, stopwatch.steps)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
