"""This machine's NVIDIA cards, from the driver's management library."""

import os
from dataclasses import dataclass

from deployments.cluster.ray_internals import pynvml


@dataclass(frozen=True)
class Card:
    index: int
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int | None  # None if it shares the host's memory
    free_bytes: int | None


@dataclass(frozen=True)
class Driver:
    version: str | None
    error: str | None  # of a driver that is installed and does not answer
    cards: list[Card]

    @classmethod
    def find(cls) -> "Driver":
        try:
            pynvml.nvmlInit()
            try:
                cards = [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
                return cls(pynvml.nvmlSystemGetDriverVersion(), None, cards)
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError_LibraryNotFound:
            return cls(None, None, [])
        except pynvml.NVMLError as error:
            return cls(None, str(error).rstrip("."), [])

    @property
    def visible(self) -> list[Card]:
        """In the order in which Ray hands them out."""
        if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return self.cards
        return [
            card
            for name in filter(None, map(str.strip, names.split(",")))
            for card in self.cards
            if name == str(card.index) or card.uuid.startswith(name)
        ]


def _card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError_NotSupported:
        total = free = None
    name, capability = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(index, pynvml.nvmlDeviceGetUUID(handle), name, capability, total, free)
