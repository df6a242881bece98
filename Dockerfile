# One image for the head and the workers. vLLM's wheels bring CUDA's libraries, and the node brings the driver.
FROM python:3.12-slim-bookworm

# Triton compiles its kernels with gcc, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ make wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 ray
USER ray
# Made here as ray, since a folder that is made for a mount belongs to root.
RUN mkdir -p ~/raygate ~/.cache/huggingface ~/.local/share/raygate
WORKDIR /home/ray/raygate

COPY --chown=ray Makefile pyproject.toml README.md LICENSE serve.yaml ./
COPY --chown=ray requirements requirements
COPY --chown=ray gateway gateway
COPY --chown=ray deployments deployments
ARG DEVICE=gpu
# Another release of vLLM than the default: --build-arg VLLM=0.36.0.
ARG VLLM=
RUN UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 make install DEVICE=$DEVICE VLLM=$VLLM
# The image has no nvcc, so FlashInfer's kernels are off unless they come prebuilt: --build-arg KERNELS=prebuilt.
# A build has no GPU, and the `vllm` command needs some platform.
ARG KERNELS=none
RUN test "$KERNELS" = none || PIP_NO_CACHE_DIR=1 VLLM_TARGET_DEVICE=cpu .venv/bin/vllm download-kernels
# KubeRay starts Ray in a login shell, which sets PATH anew.
RUN echo 'export PATH=$HOME/raygate/.venv/bin:$PATH:/usr/local/nvidia/bin' >> ~/.profile

# The store and the request log. With no `-v`, Docker still keeps them in a volume that has no name.
VOLUME /home/ray/.local/share/raygate

# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/home/ray/raygate/.venv/bin:$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# What vLLM, Triton and FlashInfer compile is kept in the models' volume, so that it outlasts the container.
ENV VLLM_CACHE_ROOT=/home/ray/.cache/huggingface/vllm FLASHINFER_WORKSPACE_BASE=/home/ray/.cache/huggingface/flashinfer
