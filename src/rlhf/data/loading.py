"""Loads the training set and the evaluation sets from the sources that the `data` keys name."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from rlhf.data.cache import CachedSource
from rlhf.data.column_names import MAIN_FIELDS
from rlhf.data.image_rows import has_images
from rlhf.data.order import RowOrder
from rlhf.data.records import Records
from rlhf.data.settings import ColumnSettings, DataSettings, Sources, SourceSettings
from rlhf.data.shapes.base import Shape
from rlhf.data.sources import OF_ENVIRONMENT, DataSource, HasRows
from rlhf.errors import UserError
from rlhf.protocols import Progress
from rlhf.types import T

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Datasets(Generic[T]):
    """A run's tokenised training set and evaluation sets. The fingerprint lets a resumed run notice other data."""

    train: Records[T]
    eval: dict[str, Records[T]]  # by the prefix of their metrics
    fingerprint: str
    blend: list[tuple[int, float]] | None  # each source's number of rows in `train`, and its weight
    eval_fingerprint: str = ""  # of `data.eval`, which a training run may change when it resumes

    def order(self, batch_size: int, seed: int) -> RowOrder:
        """Returns the sampler that decides which training rows each step gets."""
        return RowOrder(len(self.train), batch_size, seed, self.blend)

    @property
    def by_name(self) -> dict[str, Records[T]]:
        """The training set and each evaluation set, under the names that the user sees."""
        return {"train": self.train} | {prefix.rstrip("/"): records for prefix, records in self.eval.items()}

    def longest_taken(self, order: RowOrder, steps: int) -> Records[T]:
        """Returns the training records that a run of `steps` steps would use, longest first."""
        if steps >= order.steps_per_epoch:
            return self.train.longest_first()
        return self.train[np.concatenate([order.at(step) for step in range(steps)])].longest_first()


def load_datasets(
    shape: Shape[T], progress: Progress, key: str = "data.train", environment: object = None
) -> Datasets[T]:
    """Loads `data.train` and `data.eval` in this shape, and splits off `data.holdout`.

    `environment` is the settings of the run's environment, whose own data those keys may name.
    """
    settings = shape.settings
    parts, fingerprint = _load(shape, progress, key, settings.train, environment)
    held_out, eval_fingerprint = _load_given_eval_sets(shape, progress, environment)
    given = {f"data.{prefix[:-1].replace('/', '.', 1)}": records for prefix, records in held_out.items()}
    if settings.holdout is not None:
        is_held = _held_out(whole := Records.joined(parts), settings.holdout)
        held_out["eval/holdout/" if given else "eval/"] = replace(whole[is_held][: settings.eval_rows], dropped=0)
        masks = np.split(is_held, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
        parts = [part[~mask] for part, mask in zip(parts, masks, strict=True)]
        if not all(parts):
            raise UserError("data.holdout leaves no row of a source to train on. Lower it, or give data.eval.")
    blend = None if settings.weights is None else list(zip(map(len, parts), settings.weights, strict=True))
    train = Records.joined(parts)
    for eval_key, records in given.items():
        _warn_of_overlap(eval_key, records, train)
    return Datasets(train, held_out, fingerprint, blend, eval_fingerprint)


def load_eval_sets(shape: Shape[T], progress: Progress, environment: object) -> tuple[dict[str, Records[T]], str]:
    """Returns the held-out sets by their prefixes, with a fingerprint. Only `data.holdout` has `data.train` read."""
    if shape.settings.holdout is None:
        return _load_given_eval_sets(shape, progress, environment)
    whole = load_datasets(shape, progress, environment=environment)
    return dict(whole.eval), f"{whole.fingerprint}; {whole.eval_fingerprint}"


def _load_given_eval_sets(
    shape: Shape[T], progress: Progress, environment: object
) -> tuple[dict[str, Records[T]], str]:
    """Returns the sets of `data.eval` by the prefixes of their metrics, and one fingerprint of them all."""
    settings = shape.settings
    named = settings.eval if isinstance(settings.eval, dict) else {"": settings.eval} if settings.eval else {}
    if settings.eval == f"{OF_ENVIRONMENT}eval" and isinstance(environment, HasRows) and not environment.rows("eval"):
        log.info("data.eval: the environment has no data to evaluate on. data.holdout would split some off.")
        named = {}
    sets, fingerprints = {}, []
    for name, sources in named.items():
        own, fingerprint = _load(shape, progress, f"data.eval.{name}".rstrip("."), sources, environment, is_eval=True)
        sets[f"eval/{name}/" if name else "eval/"] = Records.joined(own)[: settings.eval_rows]
        fingerprints.append(fingerprint)
    return sets, "; ".join(fingerprints)


def load_every_row(shape: Shape[T], progress: Progress, environment: object = None) -> tuple[Records[T], str]:
    """Loads `data.train` in file order and allows no bad row, for jobs that write one output line for each row."""
    if unused := [key for key in ("weights", "holdout") if getattr(shape.settings, key) is not None]:
        raise UserError(f"data.{unused[0]} would go unused: this algorithm goes through every row once. Drop it.")
    parts, fingerprint = _load(shape, progress, "data.train", shape.settings.train, environment, is_strict=True)
    return Records.joined(parts), fingerprint


def _load(
    shape: Shape[T],
    progress: Progress,
    key: str,
    sources: Sources,
    environment: object,
    is_eval: bool = False,
    is_strict: bool = False,
) -> tuple[list[Records[T]], str]:
    """Returns the records of each of these sources, and one fingerprint of them all."""
    max_rows = shape.settings.eval_rows if is_eval else None
    loaded = [
        CachedSource(source, named, shape, progress, max_rows, is_strict).load()
        for source, named in _sources(key, sources, shape.settings, environment, is_eval)
    ]
    return [records for records, _ in loaded], "; ".join(fingerprint for _, fingerprint in loaded)


def data_has_images(settings: DataSettings, environment: object) -> bool:
    """Tells whether a row of `data.train` or `data.eval` has an image. It reads only as far as the first that has."""
    evals = settings.eval.values() if isinstance(settings.eval, dict) else filter(None, [settings.eval])
    given = [("data.train", settings.train, False), *(("data.eval", each, True) for each in evals)]
    for key, sources, is_eval in given:
        for source, named in _sources(key, sources, settings, environment, is_eval):
            with suppress(UserError):  # loading the data reports it
                if has_images(source.rows(), named.images):
                    return True
    return False


def _sources(
    key: str, sources: Sources, settings: DataSettings, environment: object, is_eval: bool
) -> Iterator[tuple[DataSource, ColumnSettings]]:
    """Yields each source that a key lists, with the names of its columns."""
    for entry in [sources] if isinstance(sources, str) else sources:
        own = SourceSettings(path=entry) if isinstance(entry, str) else entry
        named = settings.columns.model_copy(update=own.columns.model_dump(exclude_none=True))
        yield replace(_source(key, own, settings, named, is_eval), environment=environment), named


def _source(key: str, own: SourceSettings, settings: DataSettings, named: ColumnSettings, is_eval: bool) -> DataSource:
    """Describes one source, taking whatever its own entry leaves open from the `data` keys."""
    subset, split, revision = (
        getattr(own, name) or getattr(settings, "eval_" * is_eval + name) for name in ("subset", "split", "revision")
    )
    header = own.header or settings.header
    return DataSource(
        *(key, own.path, subset, split, "test" if is_eval else "train", revision),
        *(own.encoding or settings.encoding, own.delimiter or settings.delimiter, tuple(header) if header else None),
        named_columns=tuple(name for field in MAIN_FIELDS if (name := getattr(named, field))),
    )


def _warn_of_overlap(key: str, records: Records[T], train: Records[T]) -> None:
    """Warns of evaluation rows that are also trained on, as when their file matches the glob of `data.train`."""
    if count := np.isin(records.holdout_keys, train.holdout_keys).sum():
        log.warning(
            "%s: %d of its %d rows have a prompt or document that is also trained on. "
            "Take them out of data.train, or split a set off with data.holdout.",
            *(key, count, len(records)),
        )


def _held_out(records: Records[T], amount: float) -> np.typing.NDArray[np.bool_]:
    """Returns a mask of the records to hold out, given their number or their share.

    Those with the lowest holdout keys are chosen. A key is a hash of the prompt, so rows with one prompt stay together,
    and the choice doesn't depend on the seed and hardly changes when rows are added.
    """
    wanted = amount if isinstance(amount, int) else max(1, round(amount * len(records)))
    if wanted >= len(records):
        raise UserError(f"data.holdout={amount} leaves none of the {len(records)} rows to train on. Lower it.")
    holdout_keys = records.holdout_keys
    order = np.lexsort((np.random.RandomState(0).permutation(len(holdout_keys)), holdout_keys))
    is_held: np.typing.NDArray[np.bool_] = holdout_keys <= holdout_keys[order[wanted - 1]]
    if is_held.all() or is_held.sum() > 2 * wanted + 16:
        log.warning("data.holdout: so many rows share a prompt or document that it is both trained on and held out.")
        is_held[order[wanted:]] = False
    log.info("data.holdout: %d of %d rows are held out.", is_held.sum(), len(records))
    return is_held
