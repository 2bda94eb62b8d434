"""Sets runs side by side on one page: python -m rlhf.report DIR..."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rlhf import durable
from rlhf.errors import UserError
from rlhf.process_log import exit_status
from rlhf.redaction import printable
from rlhf.reporting.page import REPORT, may_write, render_page
from rlhf.reporting.runs import find_runs
from rlhf.reporting.sweep_metric import best_job


def report(folders: Sequence[Path], output: Path | None = None) -> Path:
    """Writes the page and returns its path. For a sweep it also names the best job."""
    runs = find_runs(folders)
    output = output or (folders[0] / REPORT if len(folders) == 1 else Path("comparison.html"))
    if not may_write(output):
        raise UserError(f"{output} is no report of rlhf, and would be overwritten. Name another file with --output.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(output, render_page(runs))
    except OSError as error:
        raise UserError(f"Can't write {output}: {error.strerror}. Name another file with --output.") from error
    if best := best_job(runs):
        print(printable(f"Best: {best}"))
    return output


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m rlhf.report", description="Sets runs side by side on one page.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="the output_dir of a run or a sweep")
    parser.add_argument("-o", "--output", type=Path, help=f"by default DIR/{REPORT}, or for several, comparison.html")
    options = parser.parse_args(arguments)

    def work() -> None:
        output = report([each.expanduser() for each in options.folders], options.output and options.output.expanduser())
        print(f"The report is in {str(output).encode(errors='backslashreplace').decode()}.")

    return exit_status(work)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
