"""Counts the rows of a source that were dropped or deserve a warning, and logs each reason once.

A bad row is faulty whatever the run, and only `data.max_bad_share` of the rows may be bad. An unusable row is sound but
of no use to this run, as when it is too long, and any number of those may be dropped.
"""

import logging
import re
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from rlhf.errors import UserError

log = logging.getLogger(__name__)

Kind = Literal["bad", "unusable", "warning", "info"]
_MAX_REASONS = 12


class UnusableRow(Exception):
    """Raised to drop a row that is sound but of no use. `reason` follows "3 of 10 rows", as in "hold images"."""

    def __init__(self, reason: str, advice: str = "") -> None:
        self.reason, self.advice = reason, advice


@dataclass
class RowReport:
    """How many rows were dropped or warned of, by reason.

    Each entry is a list of the kind, the reason, its advice, the first such row's origin and a count. Lists are used so
    that the report can be stored in the cache as JSON.
    """

    entries: list[list[Any]] = field(default_factory=list)

    def add(self, kind: Kind, reason: str, advice: str, origin: str, count: int = 1) -> None:
        """Counts rows under a reason. Once there are many reasons, new faults are counted together."""
        known = [entry for entry in self.entries if entry[:2] == [kind, reason]]
        if known:
            known[0][-1] += count
        elif kind == "bad" and len(self.entries) >= _MAX_REASONS and reason != "other faults":
            self.add(kind, "other faults", advice, origin, count)
        else:
            self.entries.append([kind, reason, advice, origin, count])

    def add_bad(self, origin: str, fault: str) -> None:
        """Counts a bad row under the first clause of its error message, so that similar faults add up."""
        fault = fault.removeprefix(f"{origin}: ")
        self.add("bad", re.split(r"\. |, but | \(|\n", fault)[0][:100], fault, origin)

    @property
    def dropped(self) -> int:
        return sum(count for kind, *_, count in self.entries if kind in ("bad", "unusable"))

    def merge(self, other: Self) -> None:
        for entry in other.entries:
            self.add(*entry)

    def check_bad_share(self, key: str, rows: int, share: float | None) -> None:
        """Raises if more than `share` of the rows are bad. None allows no bad row, and suggests no setting."""
        bad = [entry for entry in self.entries if entry[0] == "bad"]
        if sum(entry[-1] for entry in bad) > (share or 0) * rows:
            counts = "; ".join(f"{reason} ({count})" for _, reason, _, _, count in bad[:4])
            limit = f"\n{key}: over {share or 0:.3g} of its {rows} rows are bad: {counts}."
            limit += " To skip them, raise data.max_bad_share."
            raise UserError(f"{bad[0][3]}: {bad[0][2]}{'' if share is None else limit}")

    def log_summary(self, key: str, rows: int, noun: str, has_rows_left: bool) -> None:
        """Logs a line for each reason, or raises with the reasons if no row is left."""
        lines = []
        for kind, reason, advice, origin, count in self.entries:
            start = f"{key}: {count} of {rows} {noun}"
            if kind == "bad":
                lines.append((kind, f"{start} are bad and were skipped. The first: {origin}: {advice}"))
            else:
                fate = " and were dropped" if kind == "unusable" else ""
                lines.append((kind, f"{start} {reason}{fate}, the first at {origin}. {advice}".rstrip()))
        if not has_rows_left:
            causes = [line for kind, line in lines if kind in ("bad", "unusable")]
            raise UserError("\n".join([f"{key}: none is left of its {rows} {noun}.", *causes[:5]]))
        for kind, line in lines:
            log.log(logging.INFO if kind == "info" else logging.WARNING, "%s", line)


@dataclass(frozen=True)
class RowNotes:
    """Collects the warnings about one row that is kept. A reason given twice counts once.

    `files` are those that the row names, found or not, and `image_digests` are the hashes of its images.
    """

    entries: dict[tuple[Kind, str, str], None] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    image_digests: list[str] = field(default_factory=list)

    def warn(self, reason: str, advice: str = "") -> None:
        self.entries["warning", reason, advice] = None

    def info(self, reason: str) -> None:
        self.entries["info", reason, ""] = None
