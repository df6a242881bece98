"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "problem"]  # a problem keeps a model from starting
GIB = 1 << 30


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str  # unless all is well, it ends with what to do

    def __str__(self) -> str:
        return f"{self.level:<8} {self.topic:<8} " + self.text.replace("\n", "\n" + " " * 18)


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / (1 << 20):.0f} MiB"
