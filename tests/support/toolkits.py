"""Folders that look like a CUDA toolkit, and compile nothing."""

HEADERS = ("cuda_runtime.h", "curand_kernel.h", "cublasLt.h", "nvrtc.h")


def write_program(path, output=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def write_toolkit(home, major=13, headers=HEADERS):
    write_program(home / "bin/nvcc", f"Cuda compilation tools, release {major}.0, V{major}.0.88")
    (home / "include").mkdir()
    (home / "include/cuda.h").write_text(f"#define CUDA_VERSION {major}000\n")
    for name in headers:
        (home / "include" / name).touch()
    return home
