"""Environments written as OpenEnv's authors would, served by its real server. It prints its port when it listens."""

import asyncio
import io
import random
import socket
from typing import Literal

import PIL.Image
import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()


class Say(Action):
    message: str


class Told(Observation):
    text: str


class Letters(Base):
    """Two turns, each of which pays for the characters that come after a letter drawn from the seed."""

    def reset(self, seed=None, letter=None, fault=None):
        self.letter, self.fault, self.turns = letter or random.Random(seed).choice("GHIJKLMNOP"), fault, 0
        return Told(text=f"{self.letter} {seed}", metadata={"secret": 1})

    def step(self, action):
        if self.fault == "raises" or (self.fault == "at x" and self.letter == "x"):
            raise RuntimeError("the board fell over")
        self.turns += 1
        text = None if self.fault == "observes" else f"Turn {self.turns}"
        return Told(text=text, reward=sum(c > self.letter for c in action.message) / 10, done=self.turns == 2)


class Move(Action):
    way: Literal["up", "down"]
    steps: int

    @field_validator("steps")
    @classmethod
    def _not_thirteen(cls, steps):
        if steps == 13:
            raise ValueError("unlucky")
        return steps


class Place(Observation):
    height: int
    legal: list[str] = ["up", "down"]  # noqa: RUF012
    note: str = ""


class Ladder(Base):
    def reset(self):
        self.height = 0
        return Place(height=0)

    def step(self, action):
        self.height += action.steps if action.way == "up" else -action.steps
        return Place(height=self.height, reward=self.height == 3, done=self.height == 3)


class Pick(Action):
    number: int


class Doubling(Base):
    def reset(self):
        return Told(text="Pick")

    def step(self, action):
        return Told(text=str(2 * action.number))


class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        async def add(a: int, b: int) -> int:
            """Adds two numbers."""
            await asyncio.sleep(60 if a == -1 else 0)
            return a + b

        super().__init__(tools)

    def reset(self):
        return Observation(metadata={"task": "Make 5"})

    async def step_async(self, action):
        hangs = isinstance(action, CallToolAction) and action.arguments.get("a") == -1
        seen = await super().step_async(action, timeout_s=0.1 if hangs else None)
        if isinstance(action, CallToolAction) and seen.error is None:
            seen.reward, seen.done = (1, True) if seen.result.data == 5 else (-0.25, False)
        return seen

    def _step_impl(self, action):
        raise TypeError(action)


class Camera(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("camera")

        @tools.tool
        def look():
            """Takes a picture."""
            PIL.Image.new("RGB", (24, 16), "red").save(png := io.BytesIO(), "PNG")
            return ["Here:", Image(data=png.getvalue(), format="png")]

        super().__init__(tools)

    def reset(self):
        return Observation(metadata={"task": "Look"})

    def _step_impl(self, action):
        raise TypeError(action)


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/letters", create_app(Letters, Say, Told, max_concurrent_envs=64))
    app.mount("/single", create_app(Letters, Say, Told))
    app.mount("/ladder", create_app(Ladder, Move, Place, max_concurrent_envs=64))
    app.mount("/doubling", create_app(Doubling, Pick, Told, max_concurrent_envs=64))
    app.mount("/adder", create_app(Adder, CallToolAction, CallToolObservation, max_concurrent_envs=64))
    app.mount("/camera", create_app(Camera, CallToolAction, CallToolObservation, max_concurrent_envs=64))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
