"""Posts JSON to a reward's server, and keeps the key out of everything that is shown or stored."""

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
from rlhf.rewards.external.guard import GuardedSettings
from rlhf.rewards.external.results import BadRequest, Busy, Failure, PassingFailure

_SECRET_PARAMETER = re.compile(r"[?&][^=&]*(?:key|token|secret|password|sig)[^=&]*=", re.IGNORECASE)
_USER_INFO = re.compile(r"^(?:[^/]*//)?[^/]*@")


class EndpointSettings(GuardedSettings):
    """What may be a secret is refused with a UserError, since the report of a ValueError repeats the value."""

    operational = GuardedSettings.operational | {"url", "api_key_env", "retries", "concurrency"}
    is_cheap = False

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
    if _USER_INFO.match(url) or _SECRET_PARAMETER.search(url):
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
    """Empty if there is none."""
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
    """Several URLs are replicas, which take turns."""

    def __init__(self, name: str, urls: Sequence[str], settings: EndpointSettings) -> None:
        self._name = name
        self._variable = settings.api_key_env
        self._key = read_api_key(settings.api_key_env)
        self._urls = itertools.cycle(urls)
        self._client = httpx2.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=None,  # the guard's covers a whole request, while these start again with every byte
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
            trust_env=not all(is_loopback(httpx2.URL(url).host) for url in urls),  # a proxy has its own loopback
        )

    async def post(self, body: Mapping[str, Any]) -> dict[str, Any]:
        try:
            reply = await self._client.post(next(self._urls), content=json.dumps(body, default=str))
        except httpx2.HTTPError as error:
            cause = self._hidden(first_line(error)).rstrip(".")
            raise PassingFailure(f"couldn't be reached: {cause}. Check the server and its URL.") from None
        if not reply.is_success:
            raise self._refusal(reply)
        try:
            content = self._hidden(json.loads(reply.content))
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise Failure(f"answered {self._gist(reply)}, which is no JSON object. Check reward.{self._name}.url.")
        return content

    def _refusal(self, reply: httpx2.Response) -> Failure:
        message = f"answered HTTP {reply.status_code}: {self._gist(reply)}"
        if reply.is_server_error or reply.status_code in (408, 429):
            wait = _retry_after_seconds(reply.headers.get("Retry-After", ""))
            return Busy(message, wait) if wait or reply.status_code in (429, 503, 529) else PassingFailure(message)
        if reply.status_code in (400, 422):
            return BadRequest(message)
        if reply.status_code in (401, 403):
            state = f"Check the key in {self._variable}" if self._key else "No key was sent"
            message += f"\n{state}: reward.{self._name}.api_key_env={self._variable or 'NAME'} names its variable."
        elif reply.is_redirect or reply.status_code in (404, 405):
            message += f"\nCheck the path in reward.{self._name}.url."
        return Failure(message)

    def _gist(self, reply: httpx2.Response) -> str:
        try:
            text = json.dumps(self._hidden(json.loads(reply.content)), ensure_ascii=False)
        except (ValueError, RecursionError):
            text = self._hidden(reply.text)
        return repr(" ".join(text.split())[:300])

    def _hidden(self, value: Any) -> Any:
        """Servers repeat a request's headers in their errors."""
        if isinstance(value, dict):
            return {name: self._hidden(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._hidden, value))
        # A dummy such as "x" or "1", which local servers are given, would garble the reply.
        return value.replace(self._key, "[key]") if isinstance(value, str) and len(self._key) > 5 else value

    async def close(self) -> None:
        await self._client.aclose()
