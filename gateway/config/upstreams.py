"""An entry of `user_config.upstreams`."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator, model_validator
from yarl import URL

from gateway.protocols import upstream_apis
from gateway.protocols.upstream.plan import DEFAULT_MAX_BYTES
from gateway.validation import Section

Seconds = Annotated[float, Field(gt=0, le=86400)]
_ROUTE = re.compile(r"/(chat/completions|completions|responses|messages|embeddings|models)$")


class Timeouts(Section):
    connect_s: Seconds = 10
    first_byte_s: Seconds = 600
    idle_s: Seconds = 300


class UpstreamConfig(Section):
    protocol: str
    base_url: str = Field(repr=False)
    # By default, the upstream's name.
    model: Annotated[str, AfterValidator(str.strip)] | None = Field(None, min_length=1)
    api_key_env: str | None = Field(None, repr=False)
    timeouts: Timeouts = Timeouts()
    rest_s: float = Field(15, ge=0, le=86400)
    max_bytes: int = Field(DEFAULT_MAX_BYTES, ge=1 << 10, le=1 << 30)
    max_output_tokens: int | None = Field(None, ge=1)
    patch: dict[str, Any] = {}

    @field_validator("protocol")
    @classmethod
    def _check_protocol(cls, given: str) -> str:
        if (name := given.strip().lower().replace("_", "-")) not in upstream_apis():
            raise ValueError(f"it should be {' or '.join(map(repr, upstream_apis()))}")
        return name

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, given: str) -> str:
        try:
            url = URL(given.strip())
        except ValueError:
            raise ValueError("it is not a URL") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("it should start with http:// or https://")
        if url.user or url.password:
            raise ValueError("it may not hold a user or password: use `api_key_env`")
        if route := _ROUTE.search(url.path.rstrip("/")):
            raise ValueError(f"it should end before `{route[0]}`, which the gateway adds")
        return str(url)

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
            raise ValueError("do not put a key in the file: name its environment variable in `api_key_env`")
        return given

    @model_validator(mode="after")
    def _check_patch(self) -> "UpstreamConfig":
        if fixed := self.patch.keys() & {"model", "stream"}:
            raise ValueError(f"`patch` cannot set `{min(fixed)}`")
        return self
