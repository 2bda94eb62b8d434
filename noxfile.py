"""`nox` runs the checks and tests. Sessions inherit the environment, pip's and the Hub's settings included."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

OLDEST_TRANSFORMERS = "transformers==5.16.1"


def install(session: nox.Session, *groups: str, extras: str = "", constraints: Path = Path("constraints.txt")) -> None:
    tools = nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *groups)
    session.install("--constraint", str(constraints), "--editable", f".[{extras}]" if extras else ".", *tools)


@nox.session
def check(session: nox.Session) -> None:
    """ruff, mypy, import-linter and the tests on one process."""
    install(session, "test", "lint", extras="qlora,serve")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run("pytest", "-m", "not (ranks or deepspeed or kernels or gpu)", *session.posargs)


@nox.session
def ranks(session: nox.Session) -> None:
    """The tests on several processes: DDP, FSDP, context parallelism, failures and kills."""
    install(session, "test", extras="qlora")
    session.run("pytest", "-m", "ranks and not deepspeed", *session.posargs)


@nox.session
def deepspeed(session: nox.Session) -> None:
    """The tests under ZeRO."""
    install(session, "test", extras="deepspeed,qlora")
    session.run("pytest", "-m", "deepspeed", *session.posargs)


@nox.session
def kernels(session: nox.Session) -> None:
    """The Triton and Liger kernels without a GPU: run by Triton's interpreter, and compiled for sm_80 and sm_90."""
    install(session, "test", extras="liger,lora")
    session.run("pytest", "-m", "kernels", *session.posargs)


@nox.session(default=False)
def gpu(session: nox.Session) -> None:
    """Whole runs on a GPU. torch's CUDA build pins its own Triton, so constraints.txt doesn't apply."""
    session.install("--editable", ".[deepspeed,liger,qlora]", "hypothesis", "pytest")
    session.run("pytest", "-m", "gpu", *session.posargs, env={"RLHF_TEST_GPU": "1"})


@nox.session(default=False)
def oldest(session: nox.Session) -> None:
    """The tests, on the oldest supported release of transformers."""
    pins = Path("constraints.txt").read_text().splitlines()
    constraints = Path(session.create_tmp(), "constraints.txt")
    constraints.write_text("\n".join(OLDEST_TRANSFORMERS if pin.startswith("transformers==") else pin for pin in pins))
    install(session, "test", extras="qlora,serve", constraints=constraints)
    session.run("pytest", "-m", "not (deepspeed or kernels or gpu)", *session.posargs)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """A GRPO step here and in TRL, side by side."""
    install(session, "benchmark")
    session.run("python", "benchmarks/grpo.py", *session.posargs)


@nox.session(default=False)
def memory(session: nox.Session) -> None:
    """A rank's memory under each strategy, beside that of one process."""
    install(session, extras="deepspeed")
    session.run("python", "benchmarks/memory.py", *session.posargs)
