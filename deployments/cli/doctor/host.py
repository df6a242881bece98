"""This module examines the machine's memory, disks and ports."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from deployments.cli.doctor.findings import Finding, problem_if
from deployments.cli.launch.environment import check_port
from deployments.cli.models.capacity import Footprint
from deployments.cli.models.hub import Listing
from deployments.cli.sizes import GIB, MIB, size
from deployments.cluster.ray_internals import free_memory_bytes, temp_folder
from deployments.engine.memory import GATEWAY_BYTES, REPLICA_BYTES, SPARE_BYTES
from gateway.errors import ConfigError

_SHARED_MEMORY = Path("/dev/shm")
_LITTLE_SHARED_BYTES = GIB
_DOCKERS_SHARED_BYTES = 64 * MIB
_LITTLE_DISK_BYTES = 5 * GIB


def check_memory(footprints: list[Footprint], listings: list[Listing]) -> Iterator[Finding]:
    yield _check_main_memory(footprints, listings)

    shared = shutil.disk_usage(_SHARED_MEMORY).free
    if shared < _LITTLE_SHARED_BYTES:
        text = (
            f"/dev/shm has {size(shared)} free. Ray and an engine's workers talk through it. "
            "Give the container more, as with `--shm-size 8g`."
        )
        has_several_workers = any(footprint.model.workers > 1 for footprint in footprints)
        yield Finding(problem_if(has_several_workers and shared <= _DOCKERS_SHARED_BYTES), "memory", text)


def _check_main_memory(footprints: list[Footprint], listings: list[Listing]) -> Finding:
    on_cpu = [footprint for footprint in footprints if footprint.plan.device == "cpu"]
    copies = {footprint.model.name: footprint.replicas for footprint in on_cpu}
    weights = sum(listing.weight_bytes * copies.get(listing.repo.model.name, 0) for listing in listings)
    replicas = sum(footprint.replicas for footprint in footprints)
    workers = sum(footprint.replicas * footprint.model.workers for footprint in footprints)
    least = GATEWAY_BYTES + REPLICA_BYTES * replicas + weights
    # A CPU model runs in float32, which doubles most weights.
    ample = least + weights + SPARE_BYTES * (workers + 1)

    free = free_memory_bytes()
    advice = "Stop other programs, raise the container's limit, or serve fewer or smaller models."
    if free < least:
        return Finding("problem", "memory", f"{size(free)} is free, and at least {size(least)} is needed. {advice}")
    if free < ample:
        return Finding("warning", "memory", f"{size(free)} is free, and up to {size(ample)} may be needed. {advice}")
    return Finding("ok", "memory", f"{size(free)} is free.")


def check_disk(listings: list[Listing]) -> Iterator[Finding]:
    # This is a set, since two models may name one repository.
    downloads = {(_cache_of(listing), listing.repo.source, listing.missing_bytes) for listing in listings}
    missing_by_cache: Counter[str] = Counter()
    for cache, _, missing_bytes in sorted(downloads):
        missing_by_cache[cache] += missing_bytes
    if not missing_by_cache:
        missing_by_cache[constants.HF_HUB_CACHE] = 0
    for cache, missing_bytes in missing_by_cache.items():
        yield _check_cache(cache, missing_bytes)

    logs = temp_folder()
    free = shutil.disk_usage(_nearest_existing(logs)).free
    if free < _LITTLE_DISK_BYTES:
        advice = "Free some space, or move them with RAY_TMPDIR."
        yield Finding("warning", "disk", f"Ray's logs go to {logs}, which has {size(free)} free. {advice}")


def _check_cache(cache: str, missing_bytes: int) -> Finding:
    advice = "Move the cache with HF_HOME or `engine.download_dir`"
    folder = _nearest_existing(cache)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        text = f"The model cache {cache} cannot be written. {advice}, or give this user the folder."
        return Finding(problem_if(missing_bytes > 0), "disk", text)

    free = shutil.disk_usage(folder).free
    text = f"The model cache {cache} has {size(free)} free"
    if missing_bytes:
        text += f", and {size(missing_bytes)} is still to be fetched"
    if free < missing_bytes + _LITTLE_DISK_BYTES:
        return Finding(problem_if(free < missing_bytes), "disk", f"{text}. {advice}, or free some space.")
    return Finding("ok", "disk", f"{text}.")


def check_gateway_port(host: str, port: int) -> Finding:
    """Check only this port, since `raygate serve` picks Serve's others from those that are free."""
    try:
        check_port(host, port)
    except ConfigError as error:
        advice = "Change the port, or stop what listens there. If that is raygate, use `raygate apply`."
        return Finding("problem", "ports", f"{error}. {advice}")
    return Finding("ok", "ports", f"{host}:{port} is free.")


def _cache_of(listing: Listing) -> str:
    return str(listing.repo.model.hub_options["cache_dir"] or constants.HF_HUB_CACHE)


def _nearest_existing(folder: str) -> Path:
    path = Path(folder).absolute()
    while not os.path.exists(path):
        path = path.parent
    return path
