"""This module defines and checks the settings of an upstream, and reads its key."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator
from yarl import URL

from gateway.errors import ConfigError, Place, at_setting
from gateway.protocols import upstream_apis
from gateway.protocols.upstream.plan import DEFAULT_MAX_BYTES
from gateway.providers.table import Provider, table
from gateway.validation import ONE_OR_MANY, Section

Seconds = Annotated[float, Field(gt=0, le=86400)]
_ROUTE = re.compile(r"/(chat/completions|completions|responses|messages|embeddings|models)$")
_OWN_HEADERS = ("content-length", "content-type", "transfer-encoding", "connection", "accept-encoding")
_SECRET_WORDS = ("key", "token", "secret", "sig", "code", "pass", "auth", "cookie", "credential")
_UNKNOWN = Provider(protocols={})


class Timeouts(Section):
    """These limit how long the gateway waits for an upstream."""

    connect_s: Seconds = 10
    """The connection must open within this time."""
    first_byte_s: Seconds = 600
    """The reply's first byte must come within this time."""
    idle_s: Seconds = 300
    """After that, the upstream may be silent for this long."""


class UpstreamConfig(Section):
    """An upstream is a provider's API or another server, to which the gateway relays requests."""

    provider: str | None = None
    """The provider decides the default protocol and URL, and the rules that fit a request to it. A well-known host
    implies it."""
    base_url: Annotated[list[str], ONE_OR_MANY] = Field([], repr=False)
    """This is the URL that you would give the protocol's official SDK. Several URLs make a pool. The default is the
    provider's."""
    protocol: str | None = None
    """The upstream speaks this protocol. The default is the provider's."""
    model: Annotated[str, AfterValidator(str.strip)] | None = Field(None, min_length=1)
    """The upstream is asked for this model, or by default for its own name. `${NAME}` stands for a variable of the
    ingress's environment."""
    api_key_env: str | None = Field(None, repr=False)
    """This variable of the ingress's environment holds the upstream's key."""
    api_key_file: str | None = Field(None, min_length=1, repr=False)
    """This file on the ingress's node holds the key instead. If the file changes, the new key is used within a
    second."""
    timeouts: Timeouts = Timeouts()
    """These limit each wait for the upstream."""
    rest_s: float = Field(15, ge=0, le=86400)
    """After a failure, the upstream's cooldown lasts this long."""
    max_bytes: int = Field(DEFAULT_MAX_BYTES, ge=1 << 10, le=1 << 30)
    """One event, or one unstreamed reply, may be this large. A whole stream may be four times as large."""
    max_output_tokens: int | None = Field(None, ge=1)
    """This caps each request's output limit."""
    shared_account: bool = False
    """If true, every key may name any id in the upstream's account, such as a file's."""
    patch: dict[str, Any] = {}
    """This JSON merge patch is applied to each request. For example, `{top_k: null}` removes that field."""
    headers: dict[str, str] = Field({}, repr=False)
    """Each request gets these headers, whose values may hold `${NAME}`. They replace raygate's own, but
    `anthropic-beta` is joined with the client's."""

    @property
    def provider_name(self) -> str | None:
        """Return the provider that is set, or else the one that all of its hosts belong to."""
        if self.provider:
            return self.provider
        names = {table().provider_at(URL(url).host or "") for url in self.base_url}
        if len(names) == 1:
            return names.pop()
        return None

    @property
    def known(self) -> Provider:
        return table().providers.get(self.provider_name or "", _UNKNOWN)

    @property
    def protocols(self) -> list[str]:
        """Return the protocols that the upstream speaks. Any other is translated to the first."""
        if self.protocol:
            return [self.protocol]

        # The provider's protocol whose usual URL is the longest start of ours fits best.
        own_url = next(iter(self.base_url), "")
        fit = {}
        for name, usual_url in self.known.protocols.items():
            fit[name] = 0
            if usual_url and own_url.startswith(usual_url):
                fit[name] = len(usual_url)
        return [max(fit, key=fit.__getitem__), *self.known.also_speaks]

    @property
    def urls(self) -> list[URL]:
        if self.base_url:
            return [URL(url) for url in self.base_url]
        usual_url = self.known.protocols.get(self.protocols[0])
        return [URL(usual_url or "")]

    @field_validator("provider")
    @classmethod
    def _check_provider(cls, given: str | None) -> str | None:
        return _one_of(table().providers, given)

    @field_validator("protocol")
    @classmethod
    def _check_protocol(cls, given: str | None) -> str | None:
        return _one_of(upstream_apis(), given)

    @field_validator("base_url")
    @classmethod
    def _check_urls(cls, given: list[str]) -> list[str]:
        urls = [_checked_url(url) for url in given]
        if len({url.rstrip("/") for url in urls}) < len(urls):
            raise ValueError("it lists the same URL twice")
        return urls

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, given: dict[str, str]) -> dict[str, str]:
        return checked_headers(given)

    @model_validator(mode="after")
    def _check_defaults(self) -> Self:
        if not (self.protocol or self.provider_name):
            raise ValueError("it needs a `provider`, or a `protocol` and a `base_url`")
        if not self.urls[0].host:
            raise ValueError("it needs a `base_url`")
        return self

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("it should be the name of an environment variable, with no `$`, and not the key itself")
        return name

    @model_validator(mode="before")
    @classmethod
    def _refuse_key(cls, given: Any) -> Any:
        if isinstance(given, dict) and "api_key" in given:
            problem = "do not put a key here: name its variable in `api_key_env`, or its file in `api_key_file`"
            raise ConfigError(problem, about="api_key")
        return given

    @model_validator(mode="after")
    def _check_one_key(self) -> Self:
        if self.api_key_env and self.api_key_file:
            raise ConfigError("it has both `api_key_env` and `api_key_file`: keep one", about="api_key_env")
        return self

    @model_validator(mode="after")
    def _check_patch(self) -> Self:
        fixed = self.patch.keys() & {"model", "stream"}
        if fixed:
            raise ConfigError(f"`patch` cannot set `{min(fixed)}`", about="patch")
        return self


def checked_headers(given: dict[str, str]) -> dict[str, str]:
    headers = {name.strip().lower(): value.strip() for name, value in given.items()}
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise ValueError("a name may have letters, digits and `-`, and a value only printable ASCII")
        if name in _OWN_HEADERS:
            raise ConfigError(f"`{name}` is set by the gateway", about=name)
    if len(headers) < len(given):
        raise ValueError("it has the same name twice")
    return headers


def _one_of(names: Collection[str], given: str | None) -> str | None:
    if given is None:
        return None
    name = given.strip().lower().replace("_", "-")
    if name not in names:
        raise ValueError(f"it should be {' or '.join(map(repr, names))}")
    return name


def _checked_url(given: str) -> str:
    try:
        url = URL(given.strip())
    except ValueError:
        raise ValueError("it is not a URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("it should start with http:// or https://")
    if url.user or url.password:
        raise ValueError("it may not hold a user or password: use `api_key_env`")
    route = _ROUTE.search(url.path.rstrip("/"))
    if route:
        raise ValueError(f"it should end before `{route[0]}`, which the gateway adds")
    return str(url)


def may_hold_secret(name: str) -> bool:
    """Return whether an upstream's header, or a parameter of its URL, is kept out of errors and printed configs."""
    return any(word in name.lower() for word in _SECRET_WORDS)


def at_upstream(name: str, *steps: str) -> Place:
    return at_setting("user_config", "upstreams", name, *steps)


def key_of(name: str, config: UpstreamConfig) -> str | None:
    """Return the upstream's key, if it has one.

    An error does not quote the setting if that may be the key itself, given in the wrong place.
    """
    if config.api_key_file:
        return _key_in_file(config.api_key_file, at_upstream(name, "api_key_file"))
    if config.api_key_env:
        place = at_upstream(name, "api_key_env")
        if config.api_key_env.isupper():
            return read_variable(config.api_key_env, place, shown_as=config.api_key_env)
        return read_variable(config.api_key_env, place, shown_as="the variable")
    return None


def _key_in_file(path: str, place: Place) -> str:
    shown_as = "the file"
    if path.startswith(("/", ".", "~")):
        shown_as = path
    try:
        key = Path(path).expanduser().read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise ConfigError(f"{shown_as} cannot be read by the ingress: {error.strerror}", place) from None
    if not key:
        raise ConfigError(f"{shown_as} is empty", place)
    return _fit_for_header(key, place, shown_as)


def read_variable(variable: str, place: Place, shown_as: str) -> str:
    """Return the value of an environment variable that the setting at `place` names."""
    value = os.environ.get(variable, "").strip()
    if not value:
        raise ConfigError(f"{shown_as} is not set in the ingress's environment", place, code="unset_variable")
    return _fit_for_header(value, place, shown_as)


def _fit_for_header(value: str, place: Place, shown_as: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{shown_as} holds characters that are not printable ASCII", place)
    return value
