"""Scores texts with saved models, in plain transformers and peft: python reload.py JOBS.json RESULTS.json"""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import PeftModel


def outputs(kind, folder, texts, base=None, adapter=None):
    """Of one padded batch: for each text a classifier's score, or each token's log-odds or log-prob."""
    network, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    if adapter:
        network = getattr(transformers, kind).from_pretrained(base, config=network.config)
        network = PeftModel.from_pretrained(network, adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [text if isinstance(text, str) else tokenizer.apply_chat_template(text, tokenize=False) for text in texts]
    batch = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    logits = network.eval()(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits
    if kind == "AutoModelForCausalLM":
        logits = logits.log_softmax(-1).gather(2, batch.input_ids.roll(-1, 1)[..., None])
    numbers = logits[..., 1] - logits[..., 0] if kind == "AutoModelForTokenClassification" else logits[..., 0]
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
    return list(zip(rows, numbers.tolist(), strict=True))


if __name__ == "__main__":
    jobs, results = map(Path, sys.argv[1:])
    with torch.no_grad():
        results.write_text(json.dumps([outputs(**job) for job in json.loads(jobs.read_text())]))
