"""Prepares rows as an algorithm would, and shows what became of them."""

from functools import cache
from itertools import groupby

import pyarrow.parquet

from rlhf.data.chat import PromptFormat
from rlhf.data.loading import load_datasets
from rlhf.data.settings import DataSettings
from support import tiny
from support.runs import write_jsonl
from support.settings import QUIET, job

U, A = "<|user|>", "<|assistant|>"
_tokenizer = cache(tiny.tokenizer)


def chat(*said):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]


@cache
def _defaults():
    return job("algorithm=sft", "data.train=rows.jsonl").data.model_dump()


def data_settings(columns=(), **keys):
    return DataSettings(**_defaults() | keys | {"columns": _defaults()["columns"] | dict(columns)})


def sets_of(kind, settings, limit=None, tokenizer=None, **options):
    tokenizer = tokenizer or _tokenizer()
    form = PromptFormat(tokenizer, settings.chat_template, settings.chat_template_kwargs)
    return load_datasets(kind(form, settings, limit, len(tokenizer), **options), QUIET)


def written(path, rows):
    if isinstance(rows, str):
        path.write_text(rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        write_jsonl(path, rows)
    return str(path)


def runs(group, branch):
    """The ids of a branch with its prompt, in runs that are trained or not."""
    mask = [False] * len(group.prompt_ids) + (
        [True] * len(branch.token_ids) if branch.mask is None else branch.mask.tolist()
    )
    tokens = zip(group.sequence(branch), mask, strict=True)
    return [(is_trained, [token for token, _ in run]) for is_trained, run in groupby(tokens, lambda pair: pair[1])]


def shown(examples, tokenizer=None):
    """Each branch as text, with «» round the trained tokens. A scorer is read just before each «<unk>»."""
    decode = (tokenizer or _tokenizer()).decode
    return [
        "".join(f"«{decode(ids)}»" if is_trained else decode(ids) for is_trained, ids in runs(group, branch))
        for example in examples
        for group in example.groups
        for branch in group.branches
    ]


def branches(examples):
    return [branch for example in examples for group in example.groups for branch in group.branches]
