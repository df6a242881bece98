"""This module defines and checks the ingress's `user_config`, which can change while the gateway runs."""

import re
import time
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag, field_validator

from gateway.access.keys import Holder, Key, with_team
from gateway.access.teams import Team
from gateway.config.guards import GuardConfig
from gateway.config.models import ModelSpec, Name, check_names
from gateway.config.sign_on import JwtConfig
from gateway.config.sources import Source
from gateway.config.upstreams import Seconds, UpstreamConfig
from gateway.errors import ConfigError, Place, at_setting
from gateway.preprocess.images import ImageRules
from gateway.routing.aliases import weights_of
from gateway.usage.prices import Price
from gateway.validation import ONE_OR_MANY, UNION_MEMBER, Section

NEVER = 2.0**53  # the expiry of what is kept until it is deleted
_STORE_DRIVERS = {
    "sqlite": "sqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "postgresql+psycopg": "postgresql+psycopg",
}
_USER_CONFIG = at_setting("user_config")

# An application's own scheme may have any host, since a VS Code view gets a random one. Electron sends `file://`.
_ORIGIN = re.compile(r"\*|file:|[a-z-]+://[^/*]+|(?!https?:)[a-z-]+://\*")
_HOST_NAME = re.compile(r"(?:https?://)?([\w-]+(?:\.[\w-]+)*)\.?(?::\d+)?/?", re.ASCII)


class StoreConfig(Section):
    """The store is the database that keeps responses, conversations, files, batches, usage and keys."""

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


def read_live_config(user_config: Any, models: Collection[ModelSpec]) -> LiveConfig:
    """Validate the settings, and the names in them. `models` are those in the ingress's own application."""
    config = LiveConfig.read(user_config, "user_config")
    local_models = {model.name: model for model in check_names([*models, *config.models])}
    names = _served_names(config, list(local_models))

    _check_adapters(config, local_models)
    _check_aliases(config, names)
    _check_fallbacks(config, names)
    _check_prices(config, names)
    _check_teams(config, names, local_models)
    _check_keys(config, names, local_models)
    _check_guards(config, names)
    _check_can_capture(config.capture, config, _USER_CONFIG)
    return config


def check_stored_key(key: Key, config: LiveConfig, models: Collection[ModelSpec]) -> None:
    """Check the names in a key for the store, as they are for a key of the config."""
    local_models = {model.name: model for model in [*models, *config.models]}
    _check_key(key, config, _served_names(config, list(local_models)), local_models)


def _served_names(config: LiveConfig, local_names: list[str]) -> list[str]:
    """Return the names of the local models, LoRAs and upstreams, which must all differ."""
    names = list(local_names)
    for setting, added in [("adapters", list(config.adapters)), ("upstreams", list(config.upstreams))]:
        taken = set(added) & set(names)
        if taken:
            name = min(taken)
            raise ConfigError(f"'{name}' is already the name of a model", _USER_CONFIG.at(setting), about=name)
        names += added
    return names


def _check_adapters(config: LiveConfig, local_models: dict[str, ModelSpec]) -> None:
    for name, lora in config.adapters.items():
        place = _USER_CONFIG.at("adapters", name, "model")
        base = local_models.get(lora.model)
        if base is None:
            raise ConfigError(f"'{lora.model}' is not a local model", place)
        if not base.engine.get("enable_lora"):
            raise ConfigError(f"'{lora.model}' needs `enable_lora: true` under its `engine`", place)


def _check_aliases(config: LiveConfig, names: list[str]) -> None:
    place = _USER_CONFIG.at("aliases")
    for alias, given in config.aliases.items():
        weights = weights_of(given)
        if alias in names:
            raise ConfigError(f"'{alias}' is already the name of a model", place, about=alias)
        for target in weights:
            if target not in names:
                raise ConfigError(f"'{alias}' points to '{target}', {_which_is_none_of(names)}", place, about=alias)
        if not any(weights.values()):
            raise ConfigError(f"'{alias}' needs a model whose weight is above 0", place, about=alias)


def _check_fallbacks(config: LiveConfig, names: list[str]) -> None:
    place = _USER_CONFIG.at("fallbacks")
    for first, others in config.fallbacks.items():
        chain = [first, *others]
        for name in chain:
            if name not in names:
                raise ConfigError(f"it names '{name}', {_which_is_none_of(names)}", place, about=name)
        if len(set(chain)) < len(chain):
            raise ConfigError(f"'{first}' lists the same model twice, or lists itself", place, about=first)


def _check_prices(config: LiveConfig, names: list[str]) -> None:
    for name in config.prices:
        if name not in names:
            raise _not_a_model(name, config, _USER_CONFIG.at("prices"))


def _check_teams(config: LiveConfig, models: list[str], local_models: dict[str, ModelSpec]) -> None:
    names: set[str] = set()
    for team in config.teams:
        place = Place(kind="team", name=team.name)
        if team.name in names:
            raise ConfigError("two teams have this name", place.at("name"))
        names.add(team.name)
        _check_holder(team, place, config, models, local_models)
    if config.jwt and not config.teams:
        raise ConfigError("it needs `teams`, since a token is admitted as one of a team", _USER_CONFIG.at("jwt"))


def _check_keys(config: LiveConfig, models: list[str], local_models: dict[str, ModelSpec]) -> None:
    names: set[str] = set()
    digests: set[str] = set()
    for key in config.keys or ():
        place = Place(kind="key", name=key.name)
        if key.name in names:
            raise ConfigError(
                "two keys have this name. To rotate a key, put both hashes in one entry, "
                'as in sha256: ["OLD", "NEW"]. To replace it, delete the old line',
                place.at("name"),
            )
        if digests.intersection(key.sha256):
            raise ConfigError("two keys have the same value", place.at("sha256"))
        names.add(key.name)
        digests.update(key.sha256)

        _check_key(key, config, models, local_models)


def _check_key(key: Key, config: LiveConfig, models: list[str], local_models: dict[str, ModelSpec]) -> None:
    place = Place(kind="key", name=key.name)
    if key.team is not None:
        _check_is_team(key.team, config, place.at("team"))
    _check_holder(with_team(key, config.teams), place, config, models, local_models)


def _check_is_team(name: str, config: LiveConfig, place: Place) -> None:
    teams = [team.name for team in config.teams]
    if name not in teams:
        raise ConfigError(f"'{name}' is not a team (teams: {', '.join(teams) or 'none'})", place, about=name)


def _check_guards(config: LiveConfig, models: list[str]) -> None:
    names: set[str] = set()
    for guard in config.guards:
        place = Place(kind="guard", name=guard.name)
        if guard.name in names:
            raise ConfigError("two guards have this name", place.at("name"))
        names.add(guard.name)
        for name in guard.teams or ():
            _check_is_team(name, config, place.at("teams"))
        for name in guard.models or ():
            if name not in models:
                raise _not_a_model(name, config, place.at("models"))


def _check_holder(
    holder: Holder, place: Place, config: LiveConfig, models: list[str], local_models: dict[str, ModelSpec]
) -> None:
    """Check the settings that a key and a team both have."""
    _check_can_capture(holder.capture, config, place)
    for name in holder.models or ():
        if name not in models:
            raise _not_a_model(name, config, place.at("models"))
    if holder.budget is None:
        return
    if config.store is None:
        raise ConfigError("it needs the store, and this config has `store: null`", place.at("budget"))
    if holder.budget.cost is None:
        return
    for name in filter(holder.may_use, models):
        may_generate = name not in local_models or local_models[name].task == "generate"
        _check_whole_price(name, config.price_of(name), may_generate, place.at("budget"))


def _check_can_capture(capture: bool | None, config: LiveConfig, place: Place) -> None:
    if capture and config.store is None:
        raise ConfigError("it needs the store, and this config has `store: null`", place.at("capture"))


def _check_whole_price(model: str, price: Price | None, may_generate: bool, budget: Place) -> None:
    """Refuse a price that leaves some tokens free without saying so, since the budget would not limit those."""
    if price is None:
        raise ConfigError(
            f"its `cost` needs a price for '{model}'. "
            f"Add one under `prices`, such as `{model}: {{input: 0, output: 0}}` for a model that is free",
            budget,
            about="cost",
        )
    if price.model_fields_set == {"audio_minute"}:  # a request for tokens is then refused when it comes
        return
    needed = ["input"]
    if may_generate:
        needed.append("output")
    for kind in needed:
        if kind not in price.model_fields_set:
            raise ConfigError(
                f"its `cost` needs `{kind}` in the price for '{model}'. "
                f"Add it under `prices`. Write `{kind}: 0` if those tokens are free, or if the model has none",
                budget,
                about="cost",
            )


def _which_is_none_of(names: list[str]) -> str:
    return f"which is not a model (models: {', '.join(names) or 'none'})"


def _not_a_model(name: str, config: LiveConfig, place: Place) -> ConfigError:
    targets = "' or '".join(weights_of(config.aliases.get(name, {})))
    if targets:
        return ConfigError(f"'{name}' is an alias: name its model, '{targets}'", place, about=name)
    return ConfigError(f"'{name}' is not a model", place, about=name)
