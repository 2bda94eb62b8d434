"""The user's own callbacks, which watch a training run and may end it."""

import json
import logging
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from rlhf.errors import UserError, did_you_mean, first_line, user_code_error
from rlhf.user_code.loading import load_callable

log = logging.getLogger(__name__)

_EVENTS = ("on_step", "on_evaluate", "on_save")


class Callbacks:
    """An instance of each class that `callbacks` lists. Only the first rank has any."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._instances = {path: _instance_of(path) for path in paths}
        for path in paths:
            self._state_of(path)  # which refuses it now, and not at the first save

    def call(self, event: str, step: int, argument: Any) -> bool:
        """Tells every callback of an event, and returns whether any of them asks to end the run."""
        ending = [path for path in self._instances if _is_true(self._call(path, event, step, copy(argument)))]
        if ending:
            log.info("%s ends the run after step %d.", ending[0], step)
        return bool(ending)

    def listens_to(self, event: str) -> bool:
        return any(hasattr(instance, event) for instance in self._instances.values())

    def states(self) -> dict[str, Any]:
        """Returns what the callbacks keep in a checkpoint. One that fails is left out, to save the weights."""
        states = {}
        for path in self._instances:
            try:
                states[path] = self._state_of(path)
            except UserError as error:
                log.warning("The checkpoint will lack a callback's state. %s", error)
        return {path: state for path, state in states.items() if state is not None}

    def _state_of(self, path: str) -> Any:
        """Returns a callback's state as it will read back from JSON."""
        state = self._call(path, "state_dict")
        try:
            return json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            raise UserError(f"callbacks ({path}): state_dict must give what JSON holds. {first_line(error)}") from error

    def restore(self, states: Mapping[str, Any]) -> None:
        for path in self._instances:
            if path in states:
                self._call(path, "load_state_dict", states[path])

    def _call(self, path: str, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._instances[path], method, lambda *_: None)(*arguments)
        except Exception as error:
            raise user_code_error(f"callbacks ({path}): {method} failed", error) from error


def _is_true(returned: Any) -> bool:
    """Takes NumPy's and torch's truth values too, but not whatever else a last expression may have returned."""
    return (returned.tolist() if hasattr(returned, "tolist") else returned) is True


def _instance_of(path: str) -> object:
    kind = load_callable("callbacks", path, "class")
    try:
        instance = kind()
    except Exception as error:
        raise user_code_error(f"callbacks ({path}) must be a class that takes no arguments", error) from error
    own = [name for name in dir(instance) if name.startswith("on_")]
    if unknown := [name for name in own if name not in _EVENTS and callable(getattr(instance, name))]:
        raise UserError(
            f"callbacks ({path}): {unknown[0]} would never be called.{did_you_mean(unknown[0], _EVENTS)} "
            f"The events are {', '.join(_EVENTS)}."
        )
    if not own:
        raise UserError(f"callbacks ({path}) would never be called. Give it any of {', '.join(_EVENTS)}.")
    if hasattr(instance, "state_dict") != hasattr(instance, "load_state_dict"):
        raise UserError(f"callbacks ({path}) needs both state_dict and load_state_dict, or neither.")
    return instance
