"""A SQLite store is a file on the ingress's node, so it matters which node that is."""

from typing import Any

from gateway.errors import ConfigError, at_setting


def has_local_store(user_config: Any) -> bool:
    """Tell whether an ingress's config, which may not have been validated, keeps its store in SQLite."""
    if not isinstance(user_config, dict):
        return user_config is None
    store = user_config.get("store", {})
    if not isinstance(store, dict):
        return False
    url = store.get("url")
    return url is None or str(url).strip().lower().startswith("sqlite")


def split_store_error() -> ConfigError:
    return ConfigError(
        "the store is SQLite, so ingress replicas on several nodes would each have their own. "
        "Give it a PostgreSQL database that every ingress replica shares, or run one ingress replica",
        at_setting("store", "url"),
    )
