"""Makes the installed vLLM pass for another release."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

from gateway.vllm_versions import installed_version


@contextmanager
def as_release(version, folder):
    info = folder / f"vllm-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    try:
        with patch.object(sys, "path", [str(folder), *sys.path]):
            installed_version.cache_clear()
            installed_version()
        yield
    finally:
        installed_version.cache_clear()
