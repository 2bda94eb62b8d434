"""`nox` runs the checks and tests. Sessions inherit the environment, pip's and the Hub's settings included."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

OLDEST_TRANSFORMERS = "transformers==5.16.1"


def install(session: nox.Session, *groups: str, constraints: Path = Path("constraints.txt")) -> None:
    tools = nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *groups)
    session.install("--constraint", str(constraints), "--editable", ".", *tools)


@nox.session
def check(session: nox.Session) -> None:
    """ruff, mypy, import-linter and the tests."""
    install(session, "test", "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run("pytest", *session.posargs)


@nox.session(default=False)
def oldest(session: nox.Session) -> None:
    """The tests, on the oldest supported release of transformers."""
    pins = Path("constraints.txt").read_text().splitlines()
    constraints = Path(session.create_tmp(), "constraints.txt")
    constraints.write_text("\n".join(OLDEST_TRANSFORMERS if pin.startswith("transformers==") else pin for pin in pins))
    install(session, "test", constraints=constraints)
    session.run("pytest", *session.posargs)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """A GRPO step here and in TRL, side by side."""
    install(session, "benchmark")
    session.run("python", "benchmarks/grpo.py", *session.posargs)
