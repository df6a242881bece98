"""Puts the Python of one of vLLM's official wheels in a folder, to stand ahead of the installed build on PYTHONPATH.

    python -m tests.versions.wheel VERSION FOLDER

That takes a few seconds, and no second copy of torch. Parsers, grammars, flags and the scheduler then run.
"""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# The tests depend on what these packages do, so the wheel gets its own wherever the installed one does not suit it.
_DEPENDENCIES = {"llguidance", "meteorjson", "mistral-common", "oss-harmony", "tokenizers", "transformers", "xgrammar"}


def _install(folder, *requirements):
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-cache", "--no-deps"]
    command += ["--python", sys.executable, "--target", folder, *requirements]
    subprocess.run(command, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1"})


def _is_met(requirement):
    return any(found.version in requirement.specifier for found in metadata.distributions(name=requirement.name))


def install(version, folder):
    _install(folder, f"vllm=={version}")
    for library in list(folder.rglob("*.so")):
        library.unlink()

    (wheel,) = metadata.distributions(name="vllm", path=[str(folder)])
    for requirement in map(Requirement, wheel.requires):
        if canonicalize_name(requirement.name) in _DEPENDENCIES and not _is_met(requirement):
            _install(folder, f"{requirement.name}{requirement.specifier}")


if __name__ == "__main__":
    install(sys.argv[1], Path(sys.argv[2]))
