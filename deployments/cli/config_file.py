"""A config file in either form, as YAML."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from deployments.cli.serve_file import ServeFile, is_gateway, read_serve_file
from deployments.cli.short_config import is_short, rendered
from deployments.cluster.applications import user_config_of
from gateway.errors import ConfigError


@dataclass(frozen=True)
class ConfigFile:
    raw: Any
    root: yaml.Node | None = None  # which has the lines

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            text = path.read_bytes()
            return cls(yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader))
        except OSError as error:
            raise ConfigError(error.strerror) from None
        except yaml.MarkedYAMLError as error:
            # Its own text quotes the line, which may hold a token.
            marks = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
            said = [f"{what} at line {at.line + 1}, column {at.column + 1}" for what, at in marks if what and at]
            raise ConfigError("it is not valid YAML: " + ", ".join(said)) from None
        except (yaml.YAMLError, ValueError) as error:  # the second for a date that does not exist
            raise ConfigError("it is not valid YAML: " + " ".join(str(error).split())) from None

    @property
    def is_short(self) -> bool:
        return is_short(self.raw)

    @property
    def user_config(self) -> Any:
        """As far as it can be found, in a file that may be invalid."""
        if self.is_short:
            return self.raw
        try:
            return user_config_of(next(filter(is_gateway, self.raw["applications"])))
        except (TypeError, KeyError, AttributeError, StopIteration):
            return None

    def as_serve_file(self) -> dict[str, Any]:
        if not isinstance(self.raw, dict):
            raise ConfigError("the file: it should have settings, such as `models:`")
        _refuse_repeats(self.root, set())
        return rendered(self.raw) if self.is_short else self.raw

    def read(self) -> ServeFile:
        return read_serve_file(self.as_serve_file())


def _refuse_repeats(node: yaml.Node | None, seen: set[yaml.Node]) -> None:
    """PyYAML would keep the last of two equal keys in silence."""
    if not isinstance(node, yaml.CollectionNode) or node in seen:
        return
    seen.add(node)
    keys = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else [(None, each) for each in node.value]:
        if isinstance(key, yaml.ScalarNode):
            if key.value in keys:
                raise ConfigError(f"line {key.start_mark.line + 1}: '{key.value}' is set twice")
            keys.add(key.value)
        _refuse_repeats(value, seen)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
