"""This module defines and checks the settings of a guard."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from yarl import URL

from gateway.access.keys import Key
from gateway.config.upstreams import Seconds, checked_headers
from gateway.validation import ONE_OR_MANY, Section


class GuardConfig(Section):
    """A guard reads a request before a model does, and lets it pass, changes its text or blocks it."""

    name: str = Field(min_length=1, max_length=64)
    """The name stands for the guard in errors and logs."""
    url: str | None = Field(None, repr=False)
    """Requests are posted to exactly this URL, which speaks LiteLLM's generic guardrail API."""
    app: str | None = Field(None, min_length=1)
    """This Serve application is called instead, with the same dict."""
    models: Annotated[list[str] | None, ONE_OR_MANY] = None
    """The guard applies only to these local models, LoRAs and upstreams, by whatever way a request reaches them. A
    local model includes its LoRAs. By default it applies to all."""
    keys: Annotated[list[str] | None, ONE_OR_MANY] = None
    """The guard applies only to the keys of these names, and to those of its `teams`. By default it applies to every
    caller."""
    teams: Annotated[list[str] | None, ONE_OR_MANY] = None
    """The guard applies only to these teams, and to its `keys`."""
    timeout_s: Seconds = 10
    """The guard must answer within this time."""
    on_failure: Literal["block", "pass"] = "block"
    """This says what becomes of a request when the guard fails or is late."""
    headers: dict[str, str] = Field({}, repr=False)
    """Each call of the `url` gets these headers, whose values may hold `${NAME}`."""
    params: dict[str, Any] = {}
    """The guard gets these as `additional_provider_specific_params`."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, given: str | None) -> str | None:
        if given is None:
            return None
        url = URL(given.strip())
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("it should start with http:// or https://")
        if url.user or url.password:
            raise ValueError("it may not hold a user or password: use `headers`")
        return str(url)

    @field_validator("models", "keys", "teams")
    @classmethod
    def _refuse_empty_list(cls, names: list[str] | None) -> list[str] | None:
        if not names:
            raise ValueError("it is empty, so the guard would see nothing. Remove it to guard everything")
        return names

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, given: dict[str, str]) -> dict[str, str]:
        return checked_headers(given)

    @model_validator(mode="after")
    def _check_one_target(self) -> Self:
        if (self.url is None) == (self.app is None):
            raise ValueError("it needs either a `url` or an `app`")
        return self

    def applies_to(self, models: set[str], key: Key) -> bool:
        """Tell whether it guards a key's request. `models` has the model's name and, for a LoRA, its base model's."""
        if self.models is not None and models.isdisjoint(self.models):
            return False
        if self.keys is None and self.teams is None:
            return True
        return key.name in (self.keys or ()) or key.team in (self.teams or ())
