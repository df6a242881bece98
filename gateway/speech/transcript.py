"""These types hold a request to transcribe, and its result, in no protocol's terms."""

from dataclasses import dataclass

from gateway.events import Usage

TOKENS_A_SECOND = 10  # what audio counts as, for limits and budgets in tokens


@dataclass(frozen=True, slots=True)
class Dictation:
    """This says how a recording is to be written down."""

    format: str = "json"
    language: str = ""
    prompt: str = ""
    temperature: float = 0
    translates: bool = False
    stream: bool = False
    dropped: frozenset[str] = frozenset()

    @property
    def has_times(self) -> bool:
        return self.format not in ("json", "text")

    @property
    def has_scores(self) -> bool:
        return self.format == "verbose_json"


@dataclass(frozen=True, slots=True)
class Segment:
    clip_start: int  # in frames
    start_s: float
    end_s: float
    text: str
    token_ids: list[int]
    temperature: float
    mean_logprob: float
    compression_ratio: float
    no_speech: float | None  # known if the dictation has scores


def usage_of(seconds: float) -> Usage:
    return Usage(round(seconds * TOKENS_A_SECOND), 0, 0, audio_ms=round(seconds * 1000))
