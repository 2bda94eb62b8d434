"""Runs `generator=hf` on a model, without a run round it."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from rlhf.generators.decode_loop import DecodeBatch
from rlhf.generators.decoders import Prefix, Row, SharedPromptDecoder
from rlhf.generators.hf import HFGeneratorSettings
from support import tiny

DEFAULTS = {
    "max_new_tokens": 20,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": None,
    "stop": [],
    "eos_token_ids": None,
    "placement": "auto",
    "engines": None,
    "max_restarts": 0,
    "max_gap": None,
    "max_rows": 256,
    "max_cache_tokens": 65536,
}
# Enough of them that rows end at many different times.
EOS_IDS = list(range(60, 68))


@contextmanager
def generator_of(model, eos_ids=EOS_IDS, **changes):
    generator = HFGeneratorSettings(**DEFAULTS | changes).build_colocated(tiny.tokenizer(), eos_ids)
    generator.load_weights(SimpleNamespace(replica=lambda: nullcontext(model)))
    with generator.awake():
        yield generator


def finish(generator, asked, advance=lambda _: None):
    generator.submit(asked)
    ended = {}
    while generator.is_busy:
        ended |= generator.step(advance)
    return ended


def generate(model, asked, eos_ids=EOS_IDS, advance=lambda _: None, **changes):
    with generator_of(model, eos_ids, **changes) as generator:
        ended = finish(generator, asked, advance)
    return [ended[request] for request in asked]


def started_batch(model, requests, limit, **sampling):
    """Returns a batch whose rows have each been given the token 5, so that no drawn value has had to be read."""
    batch, rows = DecodeBatch(SharedPromptDecoder(model, 1 << 16), model.network.device), []
    for request in requests:
        prefix = Prefix(np.array(request.prompt_ids))
        rows += [Row(request, seed, limit, prefix) for seed in request.seeds]
    batch.admit(rows, HFGeneratorSettings(**DEFAULTS | sampling))
    for row in rows:
        row.token_ids.append(5)
    return batch
