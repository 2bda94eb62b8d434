"""Installs the project as a user would, and runs it outside the checkout with every optional backend hidden."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.runs import Folder

ROOT = Path(__file__).parents[1]
OPTIONAL = "accelerate bitsandbytes deepspeed flash_attn liger_kernel modelscope_hub peft ray starlette submitit"
OPTIONAL += " tensorboard triton uvicorn vllm wandb"
START = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({OPTIONAL.split()}))
import rlhf.api
assert "/installed/" in rlhf.api.__file__, rlhf.api.__file__
runpy.run_module("rlhf.run", run_name="__main__")
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def wheel(folder):
    """By way of the source distribution."""
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of its own, so that uncommitted work is tested too."""
    for name in ("src", "conf", "kernels", "recipes"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
        call(*git, *arguments)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_quickstart_runs_from_an_installed_copy(source, model_folder, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    call(*pip, "--target", tmp_path / "installed", source(tmp_path / "source"))
    given = ["recipe=quickstart", f"model.path={model_folder}", "train.steps=1", "data.eval_rows=2", "output_dir=run"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    call(sys.executable, "-c", START, *given, cwd=tmp_path, env=environment)
    assert len(Folder(tmp_path / "run").steps()) == 1
    assert (tmp_path / "run/report.html").exists()
