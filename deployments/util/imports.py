"""For processes that use transformers only for its tokenizers."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_CHECKS = "transformers.utils.import_utils"


class _NoTorch(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _CHECKS or not ((spec := PathFinder.find_spec(name, path)) and spec.loader):
            return None
        load = spec.loader.exec_module

        def load_and_change(module: Any) -> None:
            load(module)
            module.is_torch_available = lambda: False

        spec.loader.exec_module = load_and_change  # type: ignore[method-assign]
        return spec


def hide_torch_from_transformers() -> None:
    """It would import torch and its own models, at 350 MiB. This imports nothing, and others can still import torch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.meta_path.insert(0, _NoTorch())
