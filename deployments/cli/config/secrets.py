"""This module finds the secrets that a config holds as plain text, to hide them or to refuse them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway.config.sources import hub_options
from gateway.config.upstreams import may_hold_secret
from gateway.config.variables import VARIABLE
from gateway.errors import ConfigError, Place, Steps

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|[_.-])(authorization|auth|cookie|(api|access)?key|token|secret|credentials?|sig(nature)?)$"
    r"|passw(or)?d$|secret[_-]|otlp(_traces)?_headers$",
    re.IGNORECASE,
)
# These end like the name of a secret, and are none.
_PLAIN_NAME = re.compile(r"(cache|idempotency|routing|ssl)[_-]?key$|(bos|eos|pad|unk|sep|mask)_token$", re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/:@]*:).+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&])([^=&]+)=([^&]*)")
_SCHEME = re.compile(r"(bearer|basic|token)?\s*", re.IGNORECASE)
_IN_ENVIRONMENT = "set it in the environment of Ray's nodes"
_ADVICE_ON_URLS = {
    "url": "set PGPASSWORD where the ingress runs, or put the password in ~/.pgpass there",
    "base_url": "name the key's variable in `api_key_env`, or its file in `api_key_file`",
    "endpoint": "set OTEL_EXPORTER_OTLP_HEADERS where the ingress runs",
}


@dataclass(frozen=True)
class Secret:
    """A secret is one value of a config that should not be shown or copied."""

    place: Place
    text: str
    shown: str  # the text, with the secret part hidden
    advice: str  # how to pass it without writing it down
    is_certain: bool = True  # false for a value that is only hidden in case it is one


def with_secrets_replaced(value: Any, replace: Callable[[Secret], str], steps: Steps = ()) -> Any:
    """Return a copy of a config in either form, or of a part of one, with each secret as `replace` gives it."""
    if isinstance(value, dict):
        return {name: with_secrets_replaced(inner, replace, (*steps, str(name))) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_secrets_replaced(inner, replace, (*steps, index)) for index, inner in enumerate(value)]
    if isinstance(value, str) and steps:
        secret = _secret_at(Place(steps), value)
        if secret:
            return replace(secret)
    return value


def without_secrets(config: Any) -> Any:
    return with_secrets_replaced(config, lambda secret: secret.shown)


def refuse_secrets(config: Any) -> None:
    """Refuse a secret, since a rendered file goes into version control and Kubernetes, and Ray logs parts of it."""

    def refuse(secret: Secret) -> str:
        if secret.is_certain:
            raise ConfigError(
                "it holds a secret, which would be in the rendered file and in Ray's copies of it. "
                f"Remove it, and {secret.advice}",
                secret.place,
            )
        return secret.text

    with_secrets_replaced(config, refuse)


def refuse_placeholders(config: Any) -> None:
    """Refuse the asterisks that `raygate config` prints, which would replace a working secret."""

    def refuse(secret: Secret) -> str:
        if secret.text == secret.shown:
            raise ConfigError(f"{HIDDEN} stands for a value that `raygate config` hid. Put it back", secret.place)
        return secret.text

    with_secrets_replaced(config, refuse)


def _secret_at(place: Place, text: str) -> Secret | None:
    keys = [step for step in place.steps if isinstance(step, str)]
    *_, parent, name = ["", "", *keys]

    if name.lstrip("-").replace("-", "_") == "hf_token":
        if isinstance(hub_options({"hf_token": text})["token"], str):
            return Secret(place, text, HIDDEN, "set HF_TOKEN on every node, or run `hf auth login` there")
        return None
    if parent == "headers":
        if _SCHEME.fullmatch(VARIABLE.sub("", text)):
            return None
        advice = f'write "${{NAME}}" for a variable that holds it, and {_IN_ENVIRONMENT}'
        return Secret(place, text, HIDDEN, advice, _is_secret_name(name))
    if parent == "env_vars":
        is_certain = _is_secret_name(name) or _url_without_secrets(text, _is_secret_name) is not None
        return Secret(place, text, HIDDEN, _IN_ENVIRONMENT, is_certain)
    if _is_secret_name(name) and "patch" in keys[:-1]:
        return Secret(place, text, HIDDEN, _ADVICE_ON_URLS["base_url"] + ', or send it in `headers` as "${NAME}"')
    if _is_secret_name(name) and parent not in ("aliases", "fallbacks"):  # whose names are those of models
        return Secret(place, text, HIDDEN, _IN_ENVIRONMENT, is_certain=False)

    if name == "base_url" or parent == "guards":
        shown = _url_without_secrets(text, may_hold_secret)
    else:
        shown = _url_without_secrets(text, _is_secret_name)
    if shown is None:
        return None
    if parent == "guards":
        return Secret(place, text, shown, 'send it in `headers` as "${NAME}"')
    return Secret(place, text, shown, _ADVICE_ON_URLS.get(name, _IN_ENVIRONMENT))


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _PLAIN_NAME.search(name)


def _url_without_secrets(text: str, is_secret: Callable[[str], bool]) -> str | None:
    """Return the URL with its secrets hidden, or None for a text that is no URL or holds no secret."""
    if not re.match(r"\s*[\w+]+://", text):
        return None
    shown, count = _PASSWORD.subn(rf"\g<1>{HIDDEN}", text)
    for name, value in _PARAMETER.findall(shown):
        if is_secret(name):
            shown = shown.replace(f"{name}={value}", f"{name}={HIDDEN}")
            count += 1
    if not count:
        return None
    return shown
