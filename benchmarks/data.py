"""Preparing chats for SFT, against TRL: python benchmarks/data.py [--without-trl] [ROWS ...]

Each side goes from a JSONL file to tokens with the assistant's marked, in a new process with an empty cache, on every
core. Imports and loading the tokenizer aren't timed. Memory is the anonymous memory of all of a side's processes, with
shared pages counted once: imports are in it, and mapped files aren't. Linux only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16
TINY = 100
COMPARED = 100  # rows, spread over the file, whose tokens and labels must be the same on both sides


def write_rows(path, count):
    numbers = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            a, b = numbers.randrange(1000), numbers.randrange(1000)
            said = {"system": "Add", "user": f"{a}+{b}", "assistant": f"{a + b}"}
            file.write(json.dumps({"messages": [{"role": who, "content": text} for who, text in said.items()]}) + "\n")


def spread(rows):
    return [rows[place * len(rows) // COMPARED] for place in range(COMPARED)]


def ours(path, cache):
    from transformers import AutoTokenizer

    from rlhf.config.command_line import plan
    from rlhf.config.validation import validate
    from rlhf.data.chat import PromptFormat
    from rlhf.data.loading import load_datasets
    from rlhf.data.shapes.demonstrations import Demonstrations
    from rlhf.train.progress import ProgressDisplay

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    (composition,) = plan(["algorithm=sft", f"data.train={path}", f"data.cache_dir={cache}"])
    settings = validate(composition).data
    start = time.perf_counter()
    shape = Demonstrations(PromptFormat(tokenizer, "auto", {}), settings, 8192, len(tokenizer))
    sets = load_datasets(shape, ProgressDisplay(lambda _: None, is_shown=False))
    list(map(sets.train.__getitem__, sets.order(BATCH, seed=0).take()))
    seconds = time.perf_counter() - start
    groups = [example.groups[0] for example in spread(sets.train)]
    return seconds, [(group.sequence(group.branches[0]), group.branches[0].targets.tolist()) for group in groups]


def trl(path, cache):
    """Without max_length it skips two passes over the rows."""
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=1))
    processes = len(os.sched_getaffinity(0))
    settings = SFTConfig(cache, use_cpu=True, assistant_only_loss=True, max_length=None, dataset_num_proc=processes)
    start = time.perf_counter()
    rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
    rows = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    labelled = [(row["input_ids"], [label for label in row["labels"] if label != -100]) for row in spread(rows)]
    # TRL also trains the newline after the end-of-turn token.
    return seconds, [(ids, labels[: labels.index(tokenizer.eos_token_id) + 1]) for ids, labels in labelled]


def anonymous_bytes(pid):
    with suppress(OSError):  # it has just ended
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(map(anonymous_bytes, children.split()))
    return 0


def measure(name, side, path):
    cache, result = path.with_suffix(f".{side}"), path.with_suffix(".result")
    process, peak = subprocess.Popen([sys.executable, __file__, "--side", side, path, cache, result]), 0
    while process.poll() is None:
        peak = max(peak, anonymous_bytes(process.pid))
        time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{name} failed.")
    seconds, tokens = json.loads(result.read_text())
    stored = sum(file.stat().st_size for file in cache.rglob("*.arrow"))
    print(
        f"{path.stem:>9} rows  {name:20}{seconds:8.2f} s{peak / 1e9:7.2f} GB  cache {stored / 1e6:.0f} MB", flush=True
    )
    return tokens


def main(counts, with_trl):
    with tempfile.TemporaryDirectory() as folder:
        for count in (TINY, *counts):
            write_rows(path := Path(folder, f"{count}.jsonl"), count)
            tokens = measure("rlhf", "ours", path)
            if count != TINY:
                assert measure("rlhf, second start", "ours", path) == tokens
            if count != TINY and with_trl:
                assert measure("TRL", "trl", path) == tokens


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        side, path, cache, result = sys.argv[2:]
        Path(result).write_text(json.dumps({"ours": ours, "trl": trl}[side](path, cache)))
    else:
        counts = [int(argument) for argument in sys.argv[1:] if argument != "--without-trl"]
        main(counts or [100_000, 1_000_000], "--without-trl" not in sys.argv)
