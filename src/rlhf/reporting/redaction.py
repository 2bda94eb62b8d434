"""Finds secrets, and makes a run's text fit to leave its folder, in a report or through a logger."""

import os
import re
from typing import Any

import yaml

_HIDDEN = "[hidden]"
_SHORTEST_SECRET = 12  # hiding a dummy such as "x" or "postgres" would garble other text
_SECRET_VARIABLE = re.compile(r"(?:_KEY|APIKEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_SETTING = re.compile(
    r"(?:(?:api|access|secret|private)[_-]?key|(?:access|api|auth|hf|hub)[_-]?token|secret|password|authorization)$",
    re.IGNORECASE,
)
# These also name columns and special tokens, so the value must look like a key too.
_DOUBTFUL_SETTING = re.compile(r"(?:\b|_)(?:key|token)$", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}-[0-9a-f]{4}-")
_URL = re.compile(r"(?:https?)?://\S+", re.IGNORECASE)
# Outside HTTP a bare name before the @ is no token: ssh://git@host.
_SECRET_IN_URL = re.compile(
    r"(?P<user>^https?://|^://(?=[^/@]*:))[^/]+(?=@)"
    r"|(?P<parameter>[?&][\w.-]*(?:key|token|secret|password|sig|signature|credential)=)[^&#\"']+",
    re.IGNORECASE,
)


def presentable(text: str) -> str:
    """Without credentials in URLs, the values of secret variables, or surrogates that UTF-8 can't hold."""
    return _hidden(text).encode(errors="backslashreplace").decode()


def _hidden(text: str) -> str:
    for name, secret in os.environ.items():
        if len(secret := secret.strip()) >= _SHORTEST_SECRET and _SECRET_VARIABLE.search(name):
            text = text.replace(secret, _HIDDEN)
    return _URL.sub(lambda url: _SECRET_IN_URL.sub(rf"\g<user>\g<parameter>{_HIDDEN}", url[0]), text)


def without_secrets(name: str, value: Any) -> Any:
    """Of a setting."""
    if isinstance(value, dict):
        return {key: without_secrets(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(name, item) for item in value]
    if isinstance(value, str):
        is_secret = _SECRET_SETTING.search(name) or (_DOUBTFUL_SETTING.search(name) and _LIKE_A_KEY.search(value))
        return _HIDDEN if is_secret and len(value) >= _SHORTEST_SECRET else _hidden(value)
    return value


def settings_in(config: str) -> dict[str, Any]:
    """Of the text of a config.yaml. `defaults` becomes a mapping from each group to its option."""
    tree = dict(yaml.safe_load(config))
    tree["defaults"] = {group: option for entry in tree.get("defaults", ()) for group, option in dict(entry).items()}
    return {str(name): without_secrets(str(name), value) for name, value in tree.items()}
