"""An environment in verifiers' classic API that pays for digits, of one turn or of many. Odd rows may fail."""

import asyncio
from functools import partial

import verifiers as vf
from datasets import Dataset


class Nagging(vf.MultiTurnEnv):
    async def env_response(self, messages, state):
        if state["info"]["fault"] == "responds":
            raise vf.InfraError("the board fell over")
        if state["info"]["fault"] == "hangs":
            await asyncio.sleep(60)
        return [vf.UserMessage(content="More")]


def load_environment(nags=False, fault="", timeout=None):
    def rows(numbers):
        return Dataset.from_list(
            [{"question": f"Count to {n}", "answer": str(n), "info": {"fault": fault * (n % 2)}} for n in numbers]
        )

    def digits(completion, info):
        if info["fault"] == "raises":
            raise RuntimeError("the rubric fell over")
        return sum(c.isdigit() for message in completion for c in message["content"] or "")

    async def number(answer, **_):
        return int(answer)

    def best(completions):
        return [1.0 for _ in completions]

    rubric = vf.Rubric([digits, best if fault == "groups" else number], weights=[0.5, 0.01])
    if fault == "judges":
        rubric = vf.RubricGroup([rubric, vf.JudgeRubric()])
    kind = Nagging if nags else vf.SingleTurnEnv
    if fault == "sandbox":
        kind = partial(vf.SandboxEnv, start_command=None)
    data = {"dataset": rows(range(6)), "eval_dataset": rows([100, 101])}
    return kind(**data, system_prompt="Be brief.", rubric=rubric, timeout_seconds=timeout)
