"""The agent of `recipe=calculator_agent`: a loop that offers the model a calculator, over OpenAI's chat API."""

import json
import operator
from typing import Any

import httpx2

from rlhf.agent import LLM, Task

Json = dict[str, Any]

OPERATIONS = {"add": operator.add, "multiply": operator.mul}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in OPERATIONS]
# The model has never been trained to call tools, so it is shown one call.
EXAMPLE: list[Json] = [
    {"role": "system", "content": "You have a calculator."},
    {"role": "user", "content": "What is 12 plus 34?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 12, "b": 34}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "46"},
    {"role": "assistant", "content": "The answer is 46."},
]
CLIENT = httpx2.Client(timeout=None, trust_env=False, limits=httpx2.Limits(max_connections=None))


def solve(task: Task, llm: LLM) -> None:
    """Lets the model call tools until it answers. The run's `reward` then checks that answer."""
    chat = [*EXAMPLE, {"role": "user", "content": task.prompt}]
    while True:
        request = {"model": llm.model, "messages": chat, "tools": TOOLS}
        reply = CLIENT.post(
            f"{llm.base_url}/chat/completions", json=request, headers={"Authorization": f"Bearer {llm.api_key}"}
        )
        chat.append(message := reply.raise_for_status().json()["choices"][0]["message"])
        if not (calls := message.get("tool_calls")):
            return
        chat += [{"role": "tool", "tool_call_id": call["id"], "content": result_of(call["function"])} for call in calls]


def result_of(call: Json) -> str:
    """Returns a call's result, or else tells the model of its mistake."""
    match json.loads(call["arguments"]):
        case {"a": int(a), "b": int(b)} if call["name"] in OPERATIONS:
            return str(OPERATIONS[call["name"]](a, b))
    return f"Error: call {' or '.join(OPERATIONS)}, with the integers a and b."
