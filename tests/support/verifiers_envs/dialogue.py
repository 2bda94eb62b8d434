"""A taskset for verifiers 0.4 whose own `Env` speaks until it is stopped, and pays for the replies' lengths."""

import verifiers.v1 as vf

__all__ = ["Dialogue", "Openings"]


class Roles(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Dialogue(vf.Env[Roles]):
    async def run(self, task, agents):
        replies = []
        async with agents.player.interaction(task) as interaction:
            while not (segment := await interaction.turn(f"Say {len(replies)}")).terminated:
                replies.append(segment.last_reply)
        interaction.trace.record_reward("length", len("".join(replies)))


class Silent(vf.Task[vf.TaskData]):
    pass


class Openings(vf.Taskset[Silent, vf.TasksetConfig]):
    def load(self):
        return [Silent(vf.TaskData(), self.config.task) for _ in range(2)]
