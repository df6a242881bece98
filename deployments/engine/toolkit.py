"""What this machine has for building GPU kernels. It imports nothing heavy and runs no program."""

import os
import re
import shutil
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

CUDA_MAJOR = 13  # of the locked wheels
USUAL_HOME = Path("/usr/local/cuda")
# FlashInfer's kernels include these, and a toolkit that is only the compiler lacks them.
_HEADERS = ("cuda_runtime.h", "curand_kernel.h", "cublasLt.h", "nvrtc.h")
_PREBUILT = ("flashinfer-cubin", "flashinfer-jit-cache")  # what `vllm download-kernels` installs


@dataclass(frozen=True)
class Toolkit:
    """Each problem is a clause for a message, or None if there is no problem."""

    cuda_home: Path | None  # of a CUDA toolkit that can build FlashInfer's and DeepGEMM's kernels
    cuda_problem: str | None  # why there is none
    c_problem: str | None  # why Triton cannot build its launchers, without which no GPU model starts
    has_prebuilt_kernels: bool

    @classmethod
    def find(cls) -> "Toolkit":
        problems = {home: _cuda_problem(home) for home in _cuda_homes()}
        home = next((home for home, problem in problems.items() if problem is None), None)
        problem = None if home else [*problems.values()][-1] if problems else "no CUDA toolkit was found"
        return cls(home, problem, _c_problem(), _has_prebuilt_kernels())


def _cuda_homes() -> list[Path]:
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return [Path(named)]
    on_path = [Path(nvcc).resolve().parent.parent] if (nvcc := shutil.which("nvcc")) else []
    return [*on_path, USUAL_HOME] if USUAL_HOME.is_dir() else on_path


def _cuda_problem(home: Path) -> str | None:
    if not shutil.which(home / "bin/nvcc"):
        return f"the CUDA toolkit in {home} has no nvcc"
    if missing := [name for name in ("cuda.h", *_HEADERS) if not (home / "include" / name).is_file()]:
        return f"the CUDA toolkit in {home} lacks {', '.join(missing)}"
    version = re.search(r"#define CUDA_VERSION (\d+)", (home / "include/cuda.h").read_text(errors="replace"))
    if not version or int(version[1]) // 1000 != CUDA_MAJOR:
        return f"the CUDA toolkit in {home} is not version {CUDA_MAJOR}"
    if not shutil.which(os.environ.get("CXX", "c++")):
        return f"the CUDA toolkit in {home} needs a C++ compiler, and there is none"
    return None


def _c_problem() -> str | None:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        return f"there is no C compiler ({' or '.join(names)})"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's C headers are not installed"
    return None


def _has_prebuilt_kernels() -> bool:
    """FlashInfer refuses those of another version."""
    try:
        versions = {metadata.version(name).partition("+")[0] for name in ("flashinfer-python", *_PREBUILT)}
    except metadata.PackageNotFoundError:
        return False
    return len(versions) == 1
