"""Resolves every install line of the manual against PyPI's own builds, for the machines that users have.

uv reads only the packages' metadata, so no CUDA library is downloaded. `torch===` rules out a local build such as
2.13.0+cpu, which needs no Triton and so hides conflicts.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from support.pages import PAGES, ROOT, read, shell_commands

pytestmark = pytest.mark.installing

LINUX, MACOS = "x86_64-manylinux_2_28", "aarch64-apple-darwin"
EXTRAS = list(tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"])
LINUX_ONLY = re.compile(r"\b(vllm|triton|liger|flash-attn)\b")
PINS = read(ROOT / "constraints.txt")
# PyTorch's own index has the CPU builds. Only PyPI is asked here, for the same version.
OTHER_INDEX = re.compile(r" --index-url \S+| --torch-backend=\w+")
DOCUMENTED = {
    shlex.join(shlex.split(OTHER_INDEX.sub("", found[1]), comments=True))
    for page in PAGES
    for command in shell_commands(read(page))
    if (found := re.search(r"pip install (.+)", command))
}


def every_extra(platform):
    extras = [extra for extra in EXTRAS if platform == LINUX or not LINUX_ONLY.match(extra)]
    return f"-c constraints.txt -e '.[{','.join(extras)}]'"


def resolve(line, platform, folder, pins=PINS, python="3.11"):
    (torch,) = re.findall(r"^torch==(.+)", pins, re.MULTILINE)
    (folder / "pins.txt").write_text(pins)
    (folder / "torch.txt").write_text(f"torch==={torch}")
    line = line.replace("constraints.txt", str(folder / "pins.txt")).replace("git+file:///path/to/clone", ROOT.as_uri())
    command = [sys.executable, "-m", "uv", "pip", "install", "--dry-run", "--no-config", "--target", folder / "empty"]
    command += ["--python-platform", platform, "--python-version", python, "-c", folder / "torch.txt"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}  # the oldest that torch has a build for
    return subprocess.run([*command, *shlex.split(line)], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_manuals_lines_are_found():
    assert {"-c constraints.txt -e .", "-c constraints.txt -e '.[lora,vllm]'"} <= DOCUMENTED


@pytest.mark.parametrize(
    ("line", "platform"),
    [
        (line, platform)
        for line in sorted(DOCUMENTED)
        for platform in (LINUX, MACOS)
        if platform == LINUX or not LINUX_ONLY.search(line)
    ],
)
def test_a_documented_line_resolves(line, platform, tmp_path):
    done = resolve(line, platform, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize("platform", [LINUX, MACOS])
def test_every_extra_resolves_together(platform, python, tmp_path):
    done = resolve(every_extra(platform), platform, tmp_path, python=python)
    assert done.returncode == 0, done.stderr
    assert ("+ nvidia-cublas" in done.stderr) == (platform == LINUX)


@pytest.mark.parametrize(
    ("line", "pins", "culprit"),
    [
        ("-c constraints.txt -e .", PINS + "triton==3.9.0\n", "triton"),
        (every_extra(LINUX), re.sub(r"transformers==.+", "transformers==5.27.1", PINS), "transformers"),
    ],
    ids=["triton", "transformers"],
)
def test_a_pin_that_conflicts_with_pypis_builds_is_noticed(line, pins, culprit, tmp_path):
    done = resolve(line, LINUX, tmp_path, pins)
    assert done.returncode != 0
    assert "No solution found" in done.stderr
    assert culprit in done.stderr
