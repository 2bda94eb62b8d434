"""Posts JSON to a reward's server, and keeps the API key out of everything that is shown or stored."""

import email.utils
import ipaddress
import itertools
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import httpx2
from pydantic import NonNegativeInt, PositiveInt, field_validator

from rlhf.errors import UserError, first_line
from rlhf.rewards.external.caller import ExternalRewardSettings
from rlhf.rewards.external.results import BadRequest, RetryableFailure, RewardFailure, ServerBusy

_SECRET_PARAMETER = re.compile(r"[?&][^=&]*(?:key|token|secret|password|sig)[^=&]*=", re.IGNORECASE)
_CREDENTIALS_IN_URL = re.compile(r"^(?:[^/]*//)?[^/]*@")


class EndpointSettings(ExternalRewardSettings):
    """The keys of the rewards that call a server.

    A value that may be a secret is refused with a UserError, since pydantic's report of a ValueError repeats it.
    """

    operational = ExternalRewardSettings.operational | {"url", "api_key_env", "retries", "concurrency"}
    is_cheap = False
    waits = True

    api_key_env: str | None
    retries: NonNegativeInt
    concurrency: PositiveInt

    @field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise UserError("A reward's api_key_env takes the name of an environment variable, in capitals, not a key.")
        return name


def check_url(url: str) -> str:
    """Returns the URL, or refuses it if it isn't HTTP or holds a secret that config.yaml would keep."""
    if _CREDENTIALS_IN_URL.match(url) or _SECRET_PARAMETER.search(url):
        raise UserError(
            "A reward's url holds a password or key, which config.yaml would keep. "
            "Put it in an environment variable, and name that in the reward's api_key_env."
        )
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise ValueError(f"this is no URL: {error}") from error
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        hint = ". For a file, use reward=function reward.function.path=FILE:reward_func" if url.endswith(".py") else ""
        raise ValueError(f"it should look like http://HOST:PORT/PATH{hint}")
    return url


def read_api_key(variable: str | None) -> str:
    """Returns the value of an environment variable, or an empty string if it is unset or not named."""
    key = os.environ.get(variable or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The variable {variable} holds characters that a key can't have. Set it again.")
    return key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _retry_after_seconds(header: str) -> float:
    """Reads a Retry-After header, which holds seconds or a date. Anything else asks for no wait."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    date = email.utils.parsedate_tz(header)
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else 0


class Endpoint:
    """An HTTP client for one reward. Several URLs are replicas, which take turns."""

    def __init__(self, name: str, urls: Sequence[str], settings: EndpointSettings) -> None:
        self._name = name
        self._variable = settings.api_key_env
        self._key = read_api_key(settings.api_key_env)
        self._urls = itertools.cycle(urls)
        self._client = httpx2.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=None,  # RewardCaller times a whole request, while httpx's limits start again with every byte
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
            trust_env=not all(is_loopback(httpx2.URL(url).host) for url in urls),  # a proxy has its own loopback
        )

    async def post(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Makes one request, and returns the JSON object in the reply. Any other outcome raises `RewardFailure`."""
        try:
            reply = await self._client.post(next(self._urls), content=json.dumps(body, default=str))
        except httpx2.HTTPError as error:
            cause = self._redact(first_line(error)).rstrip(".")
            raise RetryableFailure(f"couldn't be reached: {cause}. Check the server and its URL.") from None
        if not reply.is_success:
            raise self._failure_for(reply)
        try:
            content = self._redact(json.loads(reply.content))
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise RewardFailure(
                f"answered {self._excerpt(reply)}, which is no JSON object. Check reward.{self._name}.url."
            )
        return content

    def _failure_for(self, reply: httpx2.Response) -> RewardFailure:
        """Returns the kind of failure that an HTTP error status means, which decides whether it is retried."""
        message = f"answered HTTP {reply.status_code}: {self._excerpt(reply)}"
        if reply.is_server_error or reply.status_code in (408, 429):
            wait = _retry_after_seconds(reply.headers.get("Retry-After", ""))
            return (
                ServerBusy(message, wait) if wait or reply.status_code in (429, 503, 529) else RetryableFailure(message)
            )
        if reply.status_code in (400, 422):
            return BadRequest(message)
        if reply.status_code in (401, 403):
            state = f"Check the key in {self._variable}" if self._key else "No key was sent"
            message += f"\n{state}: reward.{self._name}.api_key_env={self._variable or 'NAME'} names its variable."
        elif reply.is_redirect or reply.status_code in (404, 405):
            message += f"\nCheck the path in reward.{self._name}.url."
        return RewardFailure(message)

    def _excerpt(self, reply: httpx2.Response) -> str:
        """Returns the start of the reply's body on one line, for a message."""
        try:
            text = json.dumps(self._redact(json.loads(reply.content)), ensure_ascii=False)
        except (ValueError, RecursionError):
            text = self._redact(reply.text)
        return repr(" ".join(text.split())[:300])

    def _redact(self, value: Any) -> Any:
        """Masks the API key in a reply, because servers repeat a request's headers in their errors."""
        if isinstance(value, dict):
            return {name: self._redact(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redact, value))
        # A dummy such as "x" or "1", which local servers are given, would garble the reply.
        return value.replace(self._key, "[key]") if isinstance(value, str) and len(self._key) > 5 else value

    async def close(self) -> None:
        await self._client.aclose()
