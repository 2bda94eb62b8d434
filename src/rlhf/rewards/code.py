"""`reward=code`: gives the share of a row's tests that the response's last code block passes, in a sandbox."""

import re
import statistics
import textwrap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

from pydantic import PositiveInt

from rlhf.errors import UserError
from rlhf.rewards.base import BaseReward, RewardContext, RewardSettings
from rlhf.rewards.code_verifier.cases import CodeTest, read_tests
from rlhf.rewards.code_verifier.sandbox import Limits, Sandbox
from rlhf.types import Prompt, Response, Scores, StepInfo

_CODE_BLOCK = re.compile(
    r"""(?P<at_start>^[ \t]*+)? (?P<fence>(?<!`)`{3,}+)
        (?(at_start) [ \t]*+) (?P<language>[^\s`]*+)
        (?(at_start) [^\n`]*+ | [ \t\r]*+) \n      # within a line, words after a fence show that it is only mentioned
        (?P<code>.*?)
        (?: (?P<end> ^[ \t]*+(?P=fence) | (?<!`)(?P=fence) (?:</\w+>)? [ \t\r]*+$) | \Z )""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_PYTHON_NAMES = ("python", "python3", "py")


class CodeSettings(RewardSettings):
    """The keys of `reward=code`."""

    operational: ClassVar[frozenset[str]] = frozenset({"concurrency"})
    waits = True

    column: str
    require_all: bool
    timeout_seconds: PositiveInt
    memory_mb: PositiveInt
    output_mb: PositiveInt
    concurrency: PositiveInt

    def build(self, name: str, context: RewardContext) -> "CodeReward":
        return CodeReward(name, self)


class CodeReward(BaseReward):
    """Runs each response's code once for each of its row's tests, and logs how many responses pass them all."""

    def __init__(self, name: str, settings: CodeSettings) -> None:
        self._key = f"reward.{name}"
        self._name = name
        self._settings = settings
        self._sandbox = Sandbox(self._key, Limits(settings.timeout_seconds, settings.memory_mb, settings.output_mb))

    def check(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            self._tests_of(prompt)

    def _tests_of(self, prompt: Prompt) -> list[CodeTest]:
        wanted = self._settings.column
        alike = (name for name in prompt.columns if name.strip().casefold() == wanted.casefold())
        if (column := wanted if wanted in prompt.columns else next(alike, None)) is None:
            raise UserError(
                f"{prompt.origin}: {self._key} needs the column {wanted!r}, but the columns are "
                f"{', '.join(map(repr, prompt.columns))}.\nName the tests' column with {self._key}.column=NAME."
            )
        return read_tests(prompt.columns[column], f"{prompt.origin}: {column}")

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        prompts = {id(response.prompt): response.prompt for response in responses}
        tests = {key: self._tests_of(prompt) for key, prompt in prompts.items()}
        attempts = [(last_code_block(response.answer), id(response.prompt)) for response in responses]
        is_over = threading.Event()
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            try:
                running = {
                    (code, key): pool.submit(self._run_tests, code, tests[key], is_over)
                    for code, key in dict.fromkeys(attempts)
                }
                shares, failures = zip(*(running[attempt].result() for attempt in attempts), strict=True)
            finally:
                is_over.set()  # so that an error or a stop signal waits for no test
                self._sandbox.kill_running()
        passes = [float(failure is None) for failure in failures]
        columns = {f"reward/{self._name}/failure": list(failures)}
        return Scores(list(shares), columns, {"accuracy": statistics.fmean(passes)}, terms={"accuracy": [*passes]})

    def _run_tests(
        self, code: str | None, tests: Sequence[CodeTest], is_over: threading.Event
    ) -> tuple[float, str | None]:
        """Returns the code's score, and why it failed the first test that it did."""
        if code is None:
            return 0.0, "no closed block of Python"
        failures: list[str] = []
        for number, test in enumerate(tests, 1):
            if is_over.is_set() or (failures and self._settings.require_all):
                break
            if (failure := test.failure(code, self._sandbox)) is not None:
                failures.append(f"test {number}: {failure}")
        if not failures:
            return 1.0, None
        return 0.0 if self._settings.require_all else (len(tests) - len(failures)) / len(tests), failures[0]


def last_code_block(text: str) -> str | None:
    """Returns the code in the last Markdown block of Python, or None if there is none or it is cut off.

    A block that names no language counts only where none is marked as Python, since it often shows an example's output.
    """
    blocks = list(_CODE_BLOCK.finditer(text))
    marked = [block for block in blocks if block["language"].lower() in _PYTHON_NAMES]
    candidates = marked or [block for block in blocks if not block["language"]]
    if not candidates or candidates[-1]["end"] is None:
        return None
    return textwrap.dedent(candidates[-1]["code"])
