# One image for the head and the workers. vLLM's wheels bring CUDA, and the node brings the driver.
FROM python:3.12-slim-bookworm

# Triton compiles its kernels with gcc, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ make wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home ray
USER ray
WORKDIR /home/ray/raygate

COPY --chown=ray Makefile pyproject.toml README.md LICENSE serve.yaml ./
COPY --chown=ray requirements requirements
COPY --chown=ray gateway gateway
COPY --chown=ray deployments deployments
ARG DEVICE=gpu
RUN UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 make install DEVICE=$DEVICE
# KubeRay starts Ray in a login shell, which sets PATH anew.
RUN echo 'export PATH=$HOME/raygate/.venv/bin:$PATH' >> ~/.profile

ENV PATH=/home/ray/raygate/.venv/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
