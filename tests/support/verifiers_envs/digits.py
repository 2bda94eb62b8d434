"""A taskset for verifiers 0.4 that pays for digits, with settings that make it misbehave."""

import asyncio
import itertools
from contextlib import suppress

import verifiers.v1 as vf

__all__ = ["Digits"]


class Data(vf.TaskData):
    answer: int
    fault: str


class Count(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def digits(self, trace: vf.Trace, runtime) -> float:
        if self.data.fault == "raises" and self.data.answer % 2:
            raise RuntimeError("the rubric fell over")
        if self.data.fault == "hangs":
            await asyncio.sleep(60)
        if self.data.fault == "executes":
            with suppress(Exception):
                return float((await runtime.run(["sh", "-c", trace.last_reply], {})).exit_code == 0)
        return sum(map(str.isdigit, trace.last_reply))

    @vf.reward(weight=0.01)
    async def number(self) -> float:
        return self.data.answer


class Config(vf.TasksetConfig):
    split: str = "train"
    fault: str = ""


class Digits(vf.Taskset[Count, Config]):
    INFINITE = True

    def load(self):
        for number in itertools.count(100 * (self.config.split == "test")):
            data = Data(prompt=f"Count to {number}", system_prompt="Be brief.", answer=number, fault=self.config.fault)
            yield Count(data, self.config.task)
