"""Keeps a run's report.html up to date."""

import logging
from pathlib import Path

from rlhf import durable
from rlhf.errors import first_line
from rlhf.reporting.page import REPORT, may_write, render_page
from rlhf.reporting.runs import Run

log = logging.getLogger(__name__)


class ReportWriter:
    """Rewrites the report in a run's folder while the run goes on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / REPORT
        self._run: Run | None = None
        self._has_warned = False

    def refresh(self) -> None:
        """Brings the report up to date. A failure must not stop training, so it only warns, and only once."""
        folder = self._path.parent
        previous, self._run = self._run, None  # dropped until this succeeds, as a signal may leave it half read
        try:
            run = previous or Run(folder, folder.resolve().name)
            if run.read_new_lines() or not previous:
                if not may_write(self._path):
                    raise FileExistsError("it is no report of rlhf. Move it away to get one")
                durable.write_text(self._path, render_page([run]))
            self._run = run
        except Exception as error:
            if not self._has_warned:
                log.warning("Can't write %s: %s.", self._path, first_line(error).rstrip("."))
            self._has_warned = True
