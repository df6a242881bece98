"""This module finds which weights a source has now: the commit of a hub's branch, or a digest of a folder's files."""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download, snapshot_download

from gateway.config.sources import WEIGHT_FILES

MODEL_FILES = ("config.json", "params.json")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tekken.json")
LORA_FILES = ("adapter_config.json",)
LORA_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_WHOLE_BYTES = 512 << 20
_SAMPLES = 1024
_SAMPLE_BYTES = 4096


def commit_of(source: str, revision: str | None, files: tuple[str, ...], options: dict[str, Any]) -> str | None:
    """Return the commit of a revision, or None if neither the hub nor the cache has any of `files`.

    Loading the source then says why.
    This asks for a file, since that also works offline and on a mirror that has no other part of the hub's API.
    """
    for name in files:
        with suppress(OSError, ValueError):
            return Path(hf_hub_download(source, name, revision=revision, **options)).parent.name
    return None


def weight_bytes(source: str, revision: object, options: dict[str, Any]) -> int | None:
    """Return the size of a model's weights, or None if they can be found neither here nor on the hub."""
    if Path(source).is_dir():
        return _size_of_weights(_sizes_in(source))

    branch = str(revision) if revision else None
    with suppress(Exception):  # the hub's client has many errors, and the cache may still know
        files = HfApi().list_repo_tree(source, revision=branch, token=options["token"])
        return _size_of_weights({file.path: getattr(file, "size", 0) for file in files})
    with suppress(OSError, ValueError):
        folder = snapshot_download(
            source, revision=branch, local_files_only=True, allow_patterns=list(MODEL_FILES), **options
        )
        return _size_of_weights(_sizes_in(folder))
    return None


def _sizes_in(folder: str) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in Path(folder).iterdir() if path.is_file()}


def _size_of_weights(sizes: dict[str, int]) -> int:
    """Count one copy, since a repository may have its weights in several formats."""
    for suffix in WEIGHT_FILES:
        weights = {name: size for name, size in sizes.items() if name.endswith(suffix)}
        in_mistrals_form = sum(size for name, size in weights.items() if name.startswith("consolidated"))
        if weights:
            return in_mistrals_form or sum(weights.values())
    return 0


def folder_digest(folder: str) -> str:
    """Return a digest that copies of a folder share, whatever their files' times."""
    digest = hashlib.sha256()
    for path in sorted(Path(folder).glob("*")):
        if path.name.endswith((*WEIGHT_FILES, *MODEL_FILES)):
            with suppress(OSError):  # the folder may be being overwritten, and loading it reports what is missing
                facts = path.stat()
                content = _file_digest(path, facts.st_size, facts.st_ino, facts.st_ctime_ns)
                digest.update(os.fsencode(path.name) + content)
    return digest.hexdigest()[:16]


@lru_cache(4096)
def _file_digest(path: Path, size: int, inode: int, changed_at: int) -> bytes:
    """Return the digest of a file. The last two arguments only tell the cache when to read the file again.

    A large file is sampled at even steps, since reading all of a large model would add minutes to each start.
    """
    with path.open("rb", buffering=0) as file:
        if size <= _WHOLE_BYTES:
            return hashlib.file_digest(file, "sha256").digest()
        digest = hashlib.sha256(str(size).encode())
        for step in range(_SAMPLES):
            offset = (size - _SAMPLE_BYTES) * step // (_SAMPLES - 1)
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        return digest.digest()
