"""Keeps a run's report.html up to date."""

import logging
from pathlib import Path

from rlhf import durable
from rlhf.errors import first_line
from rlhf.reporting.page import REPORT, may_write, page
from rlhf.reporting.runs import Run

log = logging.getLogger(__name__)


class ReportWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / REPORT
        self._shown: Run | None = None
        self._has_warned = False

    def refresh(self) -> None:
        """A failure only warns, and only once."""
        folder = self._path.parent
        shown, self._shown = self._shown, None  # a signal may leave it half read
        try:
            run = shown or Run(folder, folder.resolve().name)
            if run.read() or not shown:
                if not may_write(self._path):
                    raise FileExistsError("it is no report of rlhf. Move it away to get one")
                durable.write_text(self._path, page([run]))
            self._shown = run
        except Exception as error:
            if not self._has_warned:
                log.warning("Can't write %s: %s.", self._path, first_line(error).rstrip("."))
            self._has_warned = True
