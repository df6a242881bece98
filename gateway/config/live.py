"""This module defines the ingress's `user_config`, which can change while the gateway runs."""

import re
import time
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag, field_validator

from gateway.access.keys import Key
from gateway.access.teams import Team
from gateway.config.guards import GuardConfig
from gateway.config.models import ModelSpec, Name
from gateway.config.sign_on import JwtConfig
from gateway.config.sources import Source
from gateway.config.upstreams import Seconds, UpstreamConfig
from gateway.preprocess.images import ImageRules
from gateway.usage.prices import Price
from gateway.validation import ONE_OR_MANY, UNION_MEMBER, Section

NEVER = 2.0**53  # the expiry of what is kept until it is deleted
_STORE_DRIVERS = {
    "sqlite": "sqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "postgresql+psycopg": "postgresql+psycopg",
}

# An application's own scheme may have any host, since a VS Code view gets a random one. Electron sends `file://`.
_ORIGIN = re.compile(r"\*|file:|[a-z-]+://[^/*]+|(?!https?:)[a-z-]+://\*")
_HOST_NAME = re.compile(r"(?:https?://)?([\w-]+(?:\.[\w-]+)*)\.?(?::\d+)?/?", re.ASCII)


class StoreConfig(Section):
    """The store is the database that keeps responses, conversations, files, batches, usage, keys and captures."""

    url: str | None = Field(None, repr=False)
    """Write `sqlite:///relative.db`, `sqlite:////absolute.db` or `postgresql://…`. The default is the SQLite file
    `~/.local/share/raygate/responses.db`."""
    ttl_s: float = Field(30 * 86400, gt=0, le=100 * 365 * 86400)
    """New responses and batches are kept this long. Conversations and files expire only if you set this
    yourself."""

    @property
    def has_own_ttl(self) -> bool:
        return "ttl_s" in self.model_fields_set

    def lasting_expiry(self) -> float:
        """Return when a conversation, or a file that is not a batch's, expires if it is stored now."""
        if self.has_own_ttl:
            return time.time() + self.ttl_s
        return NEVER

    @property
    def is_local(self) -> bool:
        return self.url is None or self.url.startswith("sqlite")

    @field_validator("url")
    @classmethod
    def _name_driver(cls, url: str | None) -> str | None:
        if url is None:
            return None
        from sqlalchemy import make_url
        from sqlalchemy.exc import ArgumentError

        scheme, _, rest = url.strip().partition("://")
        if scheme.lower() not in _STORE_DRIVERS or not rest:
            raise ValueError("it should start with sqlite:/// or postgresql://")
        try:
            parsed = make_url(f"{_STORE_DRIVERS[scheme.lower()]}://{rest}")
        except (ArgumentError, ValueError):
            raise ValueError("it is not a database URL") from None
        if parsed.drivername == "sqlite" and (parsed.host or parsed.database in (None, "", ":memory:")):
            raise ValueError("SQLite needs a file, as in sqlite:///relative.db or sqlite:////absolute.db")
        return parsed.render_as_string(hide_password=False)


class LoraConfig(Section):
    """A LoRA is served under its own name, by the replicas of its base model."""

    model: str
    """This names the base model, which needs `enable_lora: true` under its `engine`."""
    source: Source
    """The LoRA is loaded from this hub id or folder."""


class Limits(Section):
    """These limits keep one caller from slowing the others down."""

    body_bytes: int = Field(32 << 20, ge=1 << 10, le=128 << 20)
    """A request's body may be this large, together with the stored items that it refers to. So may one line of a
    batch."""
    body_s: Seconds = 60
    """A client has this long to send a body, and ten times as long to send a file."""
    file_bytes: int = Field(256 << 20, ge=1 << 10)
    """An uploaded file, a recording, or the body of an Anthropic batch, may be this large."""
    stored_bytes: int = Field(10 << 30, ge=1 << 10)
    """One key's responses, conversations, files and batches may take this much of the store."""
    pdf_pages: int = Field(1000, ge=1, le=100_000)
    """A PDF that the gateway reads may have this many pages."""
    pdf_s: Seconds = 60
    """Reading one PDF may take this much CPU time."""
    audio_s: Seconds = 4 * 3600
    """A recording may be this long."""
    grammar_s: Seconds = 10
    """Compiling a schema or a grammar may take this much CPU time."""
    grammar_token_s: Seconds = 0.02
    """Applying a grammar may take this much of the engine's CPU time for each token, on average over a reply."""


class CorsConfig(Section):
    """A web page of another origin can call the gateway only if it is listed here."""

    origins: Annotated[list[str], ONE_OR_MANY] = []
    """Pages of these origins are admitted, such as `https://app.example.com`. `*` admits every page."""

    @field_validator("origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        cleaned = []
        for given in origins:
            origin = given.strip().rstrip("/").lower()
            if not _ORIGIN.fullmatch(origin):
                raise ValueError('each should be "*", or a scheme and a host such as https://app.example.com')
            if origin == "file:":
                origin = "file://"
            cleaned.append(origin)
        return cleaned

    def lists(self, origin: str) -> bool:
        origin = origin.lower()
        scheme = origin.partition("://")[0]
        return not {"*", origin, f"{scheme}://*"}.isdisjoint(self.origins)


class TracingConfig(Section):
    """The gateway sends OpenTelemetry traces of its requests to a collector."""

    endpoint: str = Field(pattern=r"^https?://\S+$", repr=False)
    """Traces go to this URL, as OTLP over HTTP."""
    sample: float = Field(1, ge=0, le=1)
    """This share of requests is traced."""


class RequestLogConfig(Section):
    """The request log has a line of JSON for each request, with no prompt or reply."""

    folder: str | None = Field(None, min_length=1)
    """Each ingress writes its files here. The default is `~/.local/share/raygate/requests`."""
    ttl_s: float = Field(30 * 86400, gt=0)
    """A file is deleted when it has not been written to for this long. Lowering this deletes older files."""


class UsageConfig(Section):
    """The store keeps a record of each request's tokens and cost."""

    user_header: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]+$")
    """This request header names the end user, such as `X-User`."""
    ttl_s: float = Field(30 * 86400, ge=0, allow_inf_nan=False)
    """Each request's record is kept this long. The daily sums stay. Lowering this deletes older records."""

    @field_validator("user_header")
    @classmethod
    def _spare_keys(cls, name: str | None) -> str | None:
        if name is None:
            return None
        name = name.lower()
        if re.search("authorization|api.?key|cookie", name):
            raise ValueError("that header holds a secret, which would be stored")
        return name


class CapturesConfig(Section):
    """These limit the prompts and replies that `capture` stores."""

    ttl_s: float = Field(7 * 86400, gt=0, le=100 * 365 * 86400)
    """A capture is kept this long. Lowering this deletes older captures."""
    max_bytes: int = Field(10 << 30, ge=1 << 10, lt=2**62)
    """All captures may take this much of the store. Beyond that, the oldest are deleted."""


def _kind_of_target(target: Any) -> str | None:
    if isinstance(target, dict):
        return UNION_MEMBER + "weights"
    if isinstance(target, str | int | float):
        return UNION_MEMBER + "model"
    return None


_Weights = dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
AliasTarget = Annotated[
    Annotated[str, Tag(UNION_MEMBER + "model")] | Annotated[_Weights, Tag(UNION_MEMBER + "weights")],
    Discriminator(
        _kind_of_target,
        custom_error_type="alias_target",
        custom_error_message="it should name one model, or give weights such as {old: 9, new: 1}",
    ),
]


class LiveConfig(Section):
    """These are the gateway's own settings. A change to them restarts nothing."""

    models: list[ModelSpec] = []
    """These local models each have an application of their own."""
    keys: list[Key] | None = None
    """These keys are admitted, beside those in the store. With this setting, even as `[]`, every caller needs a key."""
    teams: list[Team] = []
    """The keys of a team share its models, limits and budget."""
    jwt: JwtConfig | None = None
    """This turns single sign-on on. Every caller then needs a token or a key."""
    guards: list[GuardConfig] = []
    """These read each request before a model does, in this order."""
    limits: Limits = Limits()
    """These limit the size and cost of a request."""
    cors: CorsConfig = CorsConfig()
    """This admits web pages of other origins."""
    allowed_hosts: Annotated[list[str], ONE_OR_MANY] = []
    """A gateway with no keys answers to these host names, besides `localhost` and IP addresses."""
    tracing: TracingConfig | None = None
    """This turns traces on."""
    request_log: RequestLogConfig = RequestLogConfig()
    """This says where the request log is kept, and for how long."""
    usage: UsageConfig = UsageConfig()
    """This says how usage is recorded."""
    capture: bool = False
    """If true, every caller's prompts and replies are stored, unless its key or its team has `capture: false`."""
    captures: CapturesConfig = CapturesConfig()
    """This says how long captures are kept, and how much room they may take."""
    prices: dict[str, Price] = {}
    """This gives a price to a local model, a LoRA or an upstream. A LoRA with no price has its model's."""
    adapters: dict[Name, LoraConfig] = {}
    """These LoRAs are served."""
    aliases: dict[str, AliasTarget] = {}
    """An alias is another name for a model, or splits traffic among several by weight. It may have the wildcards `*`
    and `?`. A model's own name matches first, then an exact alias, then the most specific wildcard."""
    upstreams: dict[Name, UpstreamConfig] = {}
    """Requests for these names are relayed."""
    fallbacks: dict[str, Annotated[list[str], ONE_OR_MANY]] = {}
    """If a model fails, the ones that it lists here are tried in order. Aliases cannot be named, and fallbacks do not
    chain."""
    first_token_s: float = Field(30, gt=0, le=86400)
    """A local model that has made no token after this long gives way to its fallback."""
    queue_timeout_s: float = Field(600, gt=0, le=86400)
    """A request that has waited this long for a local model's first token fails with `timeout`."""
    max_failovers: int = Field(2, ge=0, le=16)
    """A request that loses its replica is resumed on another, at most this many times."""
    store: StoreConfig | None = StoreConfig()
    """This chooses the database. `null` turns the store off."""
    images: ImageRules = ImageRules()
    """This says which images a prompt may have."""
    heartbeat_s: float | None = Field(10, ge=0.05, le=3600)
    """A stream gets a heartbeat after this much silence. `null` turns heartbeats off."""
    stream_buffer_bytes: int = Field(8 << 20, ge=1 << 10)
    """A request is aborted when this much is waiting for its slow client, besides what the socket holds. This works
    only on the fast path."""

    @field_validator("keys", mode="before")
    @classmethod
    def _refuse_bare_keys(cls, keys: Any) -> Any:
        if keys is None:  # what deleting the last key's line leaves
            raise ValueError("it is empty: write `[]` to admit nobody but the store's keys, or remove it")
        return keys

    @field_validator("jwt", mode="before")
    @classmethod
    def _refuse_bare_jwt(cls, jwt: Any) -> Any:
        if jwt is None:  # which could open the gateway by a slip
            raise ValueError("it is empty: give it an `issuer` and an `audience`, or remove it")
        return jwt

    @field_validator("allowed_hosts")
    @classmethod
    def _as_bare_names(cls, hosts: list[str]) -> list[str]:
        names = []
        for host in hosts:
            found = _HOST_NAME.fullmatch(host.strip().lower())
            if found is None:
                raise ValueError("each should be one host name, such as gpu-box.local. IP addresses need no entry")
            names.append(found[1])
        return names

    @property
    def needs_key(self) -> bool:
        """Tell whether the config closes the gateway. A key in the store does that too."""
        return self.keys is not None or self.jwt is not None

    def price_of(self, model: str) -> Price | None:
        """Return the price of a model. A LoRA with no price of its own has its base model's."""
        price = self.prices.get(model)
        if price is None and model in self.adapters:
            return self.prices.get(self.adapters[model].model)
        return price
