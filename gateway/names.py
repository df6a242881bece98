"""Which model answers to a name."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from gateway.errors import GatewayError


class ModelNames:
    def __init__(self, models: Iterable[str], aliases: Mapping[str, str]) -> None:
        globs = {alias for alias in aliases if "*" in alias or "?" in alias}
        self.listed = {name: name for name in models} | {a: t for a, t in aliases.items() if a not in globs}
        # The most specific glob wins, so the order of keys in a file does not matter.
        ranked = sorted(globs, key=lambda glob: (-len(glob.replace("*", "")), glob.count("?"), glob))
        # Real model names hold brackets, so those are literal.
        self._globs = [(glob.replace("[", "[[]"), aliases[glob]) for glob in ranked]

    def resolve(self, name: str) -> str:
        if name in self.listed:
            return self.listed[name]
        for glob, target in self._globs:
            if fnmatchcase(name, glob):
                return target
        message = f"The model '{name}' does not exist. GET /v1/models lists those that do."
        raise GatewayError(message, 404, "model_not_found", "model")

    def first(self) -> str:
        if not self.listed:
            raise GatewayError("No model is configured.", 404, "model_not_found", "model")
        return next(iter(self.listed))
