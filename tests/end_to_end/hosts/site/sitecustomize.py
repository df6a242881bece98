"""Every Python process on a test host imports this. Ray would find its address by asking for a public route."""

import os
import sys
from importlib.machinery import PathFinder


class _OwnAddress:
    def find_spec(self, name, path, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            module.node_ip_address_from_perspective = lambda address=None: os.environ["VLLM_HOST_IP"]

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, _OwnAddress())
