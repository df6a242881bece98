"""Ray Serve LLM is written for vLLM 0.34, which moved one module. With this it runs on the same vLLM as raygate."""

import importlib
import sys
import types


class _Moved(types.ModuleType):
    @property
    def FrontendArgs(self):
        return importlib.import_module("vllm.entrypoints.launchers.cli_args").FrontendArgs


sys.modules[name] = _Moved(name := "vllm.entrypoints.common.cli_args")
