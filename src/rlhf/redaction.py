"""Keeps passwords and API keys out of what a run shows on a terminal, in its report or through a logger."""

import os
import re
from typing import Any

import yaml

_HIDDEN = "[hidden]"
# A dummy such as "x", "EMPTY" or "postgres" is no secret, and hiding it would garble other text.
_LIKE_A_SECRET = re.compile(r".{12}|(?=.*[A-Za-z])(?=.*[^A-Za-z]).{8}", re.DOTALL)
_MAX_DUMMY_LENGTH = 11
_SECRET_VARIABLE = re.compile(r"(?:_KEY|APIKEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_SETTING = re.compile(
    r"(?:(?:api|access|secret|private)[_-]?key|(?:access|api|auth|hf|hub)[_-]?token|secret|authorization)$",
    re.IGNORECASE,
)
_PASSWORD_SETTING = re.compile(r"pass(?:word|wd|phrase)$", re.IGNORECASE)
# These also name columns and special tokens, so the value must look like a key too.
_AMBIGUOUS_SETTING = re.compile(r"(?:\b|_)(?:key|token)$", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}-[0-9a-f]{4}-")
_URL = re.compile(r"(?:https?)?://\S+", re.IGNORECASE)
# Outside HTTP a bare name before the @ is no token: ssh://git@host.
_SECRET_IN_URL = re.compile(
    r"(?P<user>^https?://|^://(?=[^/@]*:))[^/]+(?=@)"
    r"|(?P<parameter>[?&][\w.-]*(?:key|token|secret|password|sig|signature|credential)=)[^&#\"']+",
    re.IGNORECASE,
)
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Hides the secrets in a text, and spells out the control codes that a terminal would act on."""
    return _CONTROL_CODE.sub(lambda code: code[0].encode("unicode_escape").decode(), redact(text))


def redact(text: str) -> str:
    """Hides credentials in URLs and the values of secret environment variables, and escapes what UTF-8 can't hold."""
    return _hide_secrets(text).encode(errors="backslashreplace").decode()


def _hide_secrets(text: str) -> str:
    for name, secret in os.environ.items():
        if _SECRET_VARIABLE.search(name) and _LIKE_A_SECRET.match(secret := secret.strip()):
            text = text.replace(secret, _HIDDEN)
    return _URL.sub(lambda url: _SECRET_IN_URL.sub(rf"\g<user>\g<parameter>{_HIDDEN}", url[0]), text)


def holds_secret(name: str, value: Any) -> bool:
    """Says whether a setting must be kept out of files. A short API key may stay, since local servers take dummies."""
    return isinstance(value, str | list | int) and _without_secrets(name, value, _MAX_DUMMY_LENGTH) != value


def _without_secrets(name: str, value: Any, max_dummy_length: int = 0) -> Any:
    """Returns a copy of a setting's value in which whatever is secret, by its name or its content, is hidden."""
    if isinstance(value, dict):
        return {key: _without_secrets(str(key), item, max_dummy_length) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(name, item, max_dummy_length) for item in value]
    if _PASSWORD_SETTING.search(name) and type(value) in (str, int) and value != "":
        return _HIDDEN
    if isinstance(value, str):
        is_secret = _SECRET_SETTING.search(name) or (_AMBIGUOUS_SETTING.search(name) and _LIKE_A_KEY.search(value))
        return _HIDDEN if is_secret and len(value) > max_dummy_length else _hide_secrets(value)
    return value


def redacted_settings(config: str) -> dict[str, Any]:
    """Parses the text of a config.yaml and hides its secrets. `defaults` becomes a mapping from group to option."""
    tree = dict(yaml.safe_load(config))
    tree["defaults"] = {group: option for entry in tree.get("defaults", ()) for group, option in dict(entry).items()}
    return {str(name): _without_secrets(str(name), value) for name, value in tree.items()}
