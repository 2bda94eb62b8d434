"""One epoch of DPO in TRL, in the file's order: python results_dpo_trl.py ROWS.jsonl BATCH_SIZE LEARNING_RATE

It writes model/ and metrics.jsonl beside the rows, as a run of rlhf does.
"""

import sys
from pathlib import Path

import results
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from workloads import MODEL

MICRO_BATCH = 2  # pairs, so that little is padded


def main(rows: Path, batch_size: int, learning_rate: float) -> None:
    settings = DPOConfig(
        output_dir=str(rows.parent),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=batch_size // MICRO_BATCH,
        learning_rate=learning_rate,
        lr_scheduler_type="linear",
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = DPOTrainer(model=MODEL, args=settings, train_dataset=Dataset.from_list(results.read_jsonl(rows)))
    trainer.train()
    trainer.save_model(str(rows.parent / "model"))
    results.write_jsonl(rows.parent / "metrics.jsonl", trainer.state.log_history)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
