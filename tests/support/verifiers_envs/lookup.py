"""A taskset for verifiers 0.4 with a tool, which runs in an MCP server of its own."""

import verifiers.v1 as vf

__all__ = ["Lookups"]


class Book(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "book"

    @vf.tool
    def reverse(self, word: str) -> str:
        """Spells a word backwards."""
        return word[::-1]


class TaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()


class Lookup(vf.Task[vf.TaskData, vf.State, TaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Book(config.tools)]

    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == "desserts")


class Config(vf.TasksetConfig):
    task: TaskConfig = TaskConfig()


class Lookups(vf.Taskset[Lookup, Config]):
    def load(self):
        return [Lookup(vf.TaskData(prompt="Reverse stressed"), self.config.task)]


if __name__ == "__main__":
    Book.run()
