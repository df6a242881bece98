"""Which model answers to a name."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from gateway.access.keys import ANYONE, Key
from gateway.errors import GatewayError


class ModelNames:
    """To a key, a model that it may not use does not exist."""

    def __init__(self, models: Iterable[str], aliases: Mapping[str, str]) -> None:
        globs = {alias for alias in aliases if "*" in alias or "?" in alias}
        self._exact = {name: name for name in models} | {a: t for a, t in aliases.items() if a not in globs}
        # The most specific glob wins, so the order of keys in a file does not matter.
        ranked = sorted(globs, key=lambda glob: (-len(glob.replace("*", "")), glob.count("?"), glob))
        # Real model names hold brackets, so those are literal.
        self._globs = [(glob.replace("[", "[[]"), aliases[glob]) for glob in ranked]

    def listed(self, key: Key = ANYONE) -> list[str]:
        return [name for name, target in self._exact.items() if key.may_use(target)]

    def resolve(self, name: str, key: Key = ANYONE) -> str:
        target = self._exact.get(name) or next((each for glob, each in self._globs if fnmatchcase(name, glob)), None)
        if target and key.may_use(target):
            return target
        message = f"The model '{name}' does not exist. GET /v1/models lists the available models."
        raise GatewayError(message, 404, "model_not_found", "model")

    def first(self, key: Key = ANYONE) -> str:
        if not (names := self.listed(key)):
            raise GatewayError("No model is configured.", 404, "model_not_found", "model")
        return names[0]
