"""A process that only tokenizes, or only compiles grammars, can keep those libraries from importing torch."""

import os
import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_AVAILABILITY_MODULE = "transformers.utils.import_utils"
_UNUSED_BY_GRAMMARS = ("torch", "transformers", "sentencepiece", "tiktoken")


class _TorchHider(MetaPathFinder):
    """This import hook has transformers' `is_torch_available` say no, from the moment that it is defined."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _AVAILABILITY_MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module: Any) -> None:
            load(module)
            module.is_torch_available = lambda: False

        spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def hide_torch_from_transformers() -> None:
    """Keep transformers from importing torch and its own models, which take hundreds of MiB.

    This imports nothing itself, and other code can still import torch.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.meta_path.insert(0, _TorchHider())


class _Unused:
    """This stands for each class, function and constant that xgrammar names while it is imported."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass


class _UnusedModule(ModuleType):
    def __getattr__(self, name: str) -> type[_Unused]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unused


def import_xgrammar_alone() -> None:
    """Import xgrammar without what it needs only for tensors and tokenizers. Those cannot be imported afterwards."""
    missing: dict[str, Any] = dict.fromkeys(_UNUSED_BY_GRAMMARS)
    sys.modules.update(missing)
    import_module("tvm_ffi")  # xgrammar's binding does without torch, but would use whatever has that name

    sys.modules.update({name: _UnusedModule(name) for name in _UNUSED_BY_GRAMMARS})
    import_module("xgrammar")
    sys.modules.update(missing)
