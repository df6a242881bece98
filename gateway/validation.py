"""This module turns pydantic's complaints into one place and one problem, for configs and for requests."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from gateway.errors import NOWHERE, ConfigError, Place, Steps
from gateway.errors import dotted as dotted

# YAML reads a key with nothing after it as null. For these settings, that means the default.
_MAY_BE_BARE = (
    "models",
    "engine",
    "chat_template_kwargs",
    "deployment",
    "ingress",
    "request_log",
    "adapters",
    "aliases",
    "upstreams",
    "fallbacks",
    "timeouts",
    "patch",
    "headers",
    "images",
    "limits",
    "cors",
    "prices",
    "usage",
    "guards",
    "teams",
)
_MAX_PROBLEMS = 5000
UNION_MEMBER = "member:"  # begins the tag of a union's member, which pydantic gives as a step though it is no setting
NO_SUCH_SETTING = "there is no such setting"
NO_SUCH_ARGUMENT = "vLLM has no such engine argument"
_NUMBER_WITH_COMMA = re.compile(r"\d[\d.]*(,\d+)+")
COMMA_IN_NUMBER = "a number cannot have a comma. Write decimals with a point, as in 2.5, and thousands as in 1000"
# Other gateways have these names for our settings. They are too far from ours to be taken for a misspelling.
_OTHER_NAMES = {
    "rpm": "requests_per_minute",
    "rpm_limit": "requests_per_minute",
    "rate_limit": "requests_per_minute",
    "tpm": "tokens_per_minute",
    "tpm_limit": "tokens_per_minute",
    "max_parallel_requests": "concurrent_requests",
    "max_budget": "budget",
    "api_base": "base_url",
    "url": "base_url",
    "model_list": "models",
    "model_name": "name",
}
_EXAMPLES = {
    "budget": "{cost: 200, per: month} or {tokens: 1000000, per: day}",
    "store": '{url: "sqlite:///raygate.db"}, or null for none',
    "cors": '{origins: ["https://app.example.com"]}',
    "tracing": '{endpoint: "http://collector:4318/v1/traces"}',
}
_NOT_AN_OBJECT = "it should be an object"
_PLAIN_PROBLEMS = {
    "missing": "it is required",
    "extra_forbidden": NO_SUCH_SETTING,
    "model_type": _NOT_AN_OBJECT,
    "dict_type": _NOT_AN_OBJECT,
    "list_type": "it should be a list",
}
# A message calls the entries of these lists by name.
_ENTRY_KINDS = {"models": "model", "keys": "key", "teams": "team", "guards": "guard"}


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if value:
        return [value]
    return []


# This marks a list that may also be given as its only item, or left bare.
ONE_OR_MANY = BeforeValidator(_as_list)


class Section(BaseModel):
    """Every part of the config derives from this class.

    The text below a field describes it in docs/reference/settings.md. `make docs` reads that from the source, so it
    costs a running gateway nothing.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @field_validator(*_MAY_BE_BARE, mode="before", check_fields=False)
    @classmethod
    def _read_bare_key_as_empty(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return cls.model_fields[str(info.field_name)].default
        return value

    @classmethod
    def read(cls, raw: Any, where: str) -> Self:
        """Validate `raw`, or raise a ConfigError. `where` is the key that it stands under, or "" at the top."""
        if raw is None:
            raw = {}
        try:
            return cls.model_validate(raw)
        except ValidationError as complaints:
            error = _explained(first_config_error(complaints), cls, raw)

        steps = error.place.steps
        place = Place(steps)
        if where:
            place = Place((where, *steps))
        match steps:
            case (str(entries), int(index), *rest) if entries in _ENTRY_KINDS:
                place = place_in_entry(_ENTRY_KINDS[entries], raw[entries][index], tuple(rest)) or place
        if place == NOWHERE:
            raise ConfigError(f"the file: {error}")
        raise error.moved_to(place)


def _explained(error: ConfigError, section: type[BaseModel], raw: Any) -> ConfigError:
    """Return the error with a hint, or with its likely cause, where one is known."""
    steps = error.place.steps
    if error.code == "unknown_setting":
        valid_names = section_at(section, steps[:-1]).model_fields
        return unknown_setting(error.place, valid_names)
    if error.problem == _NOT_AN_OBJECT and steps and steps[-1] in _EXAMPLES:
        return ConfigError(f"{error.problem}, such as {_EXAMPLES[str(steps[-1])]}", error.place)
    if _NUMBER_WITH_COMMA.fullmatch(str(_value_at(raw, steps))):
        return ConfigError(COMMA_IN_NUMBER, error.place)
    return error


def unknown_setting(place: Place, valid_names: Iterable[str], problem: str = NO_SUCH_SETTING) -> ConfigError:
    """Return the error for a place whose last step is none of the valid names."""
    suggestion = nearest_name(str(place.steps[-1]), valid_names)
    return ConfigError(problem, place, code="unknown_setting", suggestion=suggestion)


def nearest_name(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the valid name that was probably meant, if there is one."""
    names = list(valid_names)
    translated = _OTHER_NAMES.get(name.lower())
    if translated in names:
        return translated
    close_names = difflib.get_close_matches(name.lower(), names, n=1)
    return next(iter(close_names), None)


def own_name(name: str) -> str:
    """Return raygate's name for a setting that other gateways call `name`, and any other name as it is."""
    return _OTHER_NAMES.get(name.lower(), name)


def place_in_entry(kind: str, entry: Any, steps: Steps) -> Place | None:
    """Return a place in a list's entry by the entry's name, or None if it has no name."""
    if isinstance(entry, dict) and "name" in entry:
        return Place(steps, kind, str(entry["name"]))
    return None


def _value_at(raw: Any, steps: Steps) -> Any:
    """Follow the steps, but skip those that pydantic adds for the members of a union."""
    for step in steps:
        if isinstance(raw, str):
            break
        with suppress(LookupError, TypeError):
            raw = raw[step]
    return raw


def section_at(section: type[BaseModel], steps: Steps) -> type[BaseModel]:
    """Return the class that reads the part of `section` to which the steps lead."""
    is_in_table = False  # so that an upstream called `timeouts` is not taken for that setting
    for step in steps:
        if is_in_table or isinstance(step, int) or step not in section.model_fields:
            is_in_table = False
            continue
        annotation = section.model_fields[step].annotation
        is_in_table = get_origin(annotation) is dict
        section = section_in(annotation) or section
    return section


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the class of settings in a type such as `list[Key] | None`."""
    arguments = get_args(annotation)
    if arguments:
        return next(filter(None, map(section_in, arguments)), None)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return None


def first_problem(error: ValidationError) -> tuple[Steps, str]:
    """Return the steps to the value that is most worth reporting, and what is wrong with it."""
    complaint = _best_complaint(error)
    return complaint["loc"], _problem_of(complaint)


def first_config_error(error: ValidationError) -> ConfigError:
    """Return the complaint that is most worth reporting. A validator's own ConfigError keeps its fields."""
    complaint = _best_complaint(error)
    place = Place(tuple(step for step in complaint["loc"] if not str(step).startswith(UNION_MEMBER)))
    raised = complaint.get("ctx", {}).get("error")
    if isinstance(raised, ConfigError):
        return raised.within(place)
    if complaint["type"] == "extra_forbidden":
        return ConfigError(NO_SUCH_SETTING, place, code="unknown_setting")
    return ConfigError(_problem_of(complaint), place)


def _best_complaint(error: ValidationError) -> ErrorDetails:
    if error.error_count() > _MAX_PROBLEMS:  # listing them would hold up every other request
        return ErrorDetails(type="too_many", loc=(), msg=f"it has more than {_MAX_PROBLEMS} errors", input=None)
    complaints = error.errors(include_url=False, include_input=False)
    # A misspelt key is also a missing one, and the misspelling is the better clue.
    for complaint in complaints:
        if complaint["type"] == "extra_forbidden":
            return complaint
    return complaints[0]


def _problem_of(complaint: ErrorDetails) -> str:
    if complaint["type"] in _PLAIN_PROBLEMS:
        return _PLAIN_PROBLEMS[complaint["type"]]
    text = complaint["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    return text[:1].lower() + text[1:]
