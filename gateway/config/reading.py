"""This module reads a `user_config`, and checks that its settings fit each other and the models."""

from collections.abc import Collection
from typing import Any

from gateway.access.keys import Holder, Key, with_team
from gateway.config.live import LiveConfig
from gateway.config.models import ModelSpec, check_names
from gateway.errors import ConfigError, Place, at_setting
from gateway.routing.aliases import weights_of
from gateway.usage.prices import Price

_USER_CONFIG = at_setting("user_config")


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
    if config.capture:
        _check_has_store(config, _USER_CONFIG.at("capture"))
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
    if holder.capture:
        _check_has_store(config, place.at("capture"))
    for name in holder.models or ():
        if name not in models:
            raise _not_a_model(name, config, place.at("models"))
    if holder.budget is None:
        return
    _check_has_store(config, place.at("budget"))
    if holder.budget.cost is None:
        return
    for name in filter(holder.may_use, models):
        may_generate = name not in local_models or local_models[name].task == "generate"
        _check_whole_price(name, config.price_of(name), may_generate, place.at("budget"))


def _check_has_store(config: LiveConfig, setting: Place) -> None:
    if config.store is None:
        raise ConfigError("it needs the store, and this config has `store: null`", setting)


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
