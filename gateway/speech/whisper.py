"""This module knows Whisper's tokens: how a prompt is written, and how a reply's text and times are read."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from msgspec import Struct
from msgspec.structs import replace

from gateway.config.models import ModelSpec
from gateway.errors import invalid
from gateway.hub_files import find_file
from gateway.speech.cuts import FRAMES_A_SECOND
from gateway.tokenizer import Tokenizer

_WINDOW = 448  # tokens, of the prompt and the reply together
_LONGEST_HINT = _WINDOW // 2 - 1
_FIRST_MULTILINGUAL_END = 50257  # the vocabulary for English alone is one token shorter
_LOOP_RATIO = 2.4  # text that compresses better than this repeats itself, by Whisper's own rule
_SUPPRESSED = -100.0
# Whisper ends a phrase when all times together are likelier than any word. vLLM has no such rule, so phrases would
# run on for half a minute. A bias stands in for it, on every second time, since a GPU takes only 1,024 biases.
_TIME_BIAS = 1.5
_TIMES = 1501
_FIRST_TIMES = 500
_OWN_PROMPT = 3  # the language, the task, and that there are no times
SURE_VOICE = 0.9


class Listening(Struct, frozen=True):
    """This is a replica's job: one clip, and the tokens from which its reply goes on."""

    samples: bytes  # 16-bit, little-endian
    prompt: list[int]
    settings: dict[str, Any]  # under vLLM's names
    unscored: int = 0  # the reply's first tokens, whose logprobs do not count
    detects_voice: bool = False


class Heard(Struct, frozen=True):
    token_ids: list[int]
    logprob: float  # the sum of those that count
    is_cut_off: bool = False
    asked_logprobs: dict[int, float] = {}  # at the first place, of the job's `logprob_token_ids`
    voice: float = 1  # the probability, which only a job that `detects_voice` can lower

    @property
    def mean_logprob(self) -> float:
        return self.logprob / max(len(self.token_ids), 1)


@dataclass(frozen=True, slots=True)
class Probe:
    """This is what the model thinks of a clip before it writes a word, and what a voice detector thinks."""

    language: str
    no_speech: float  # the probability
    voice: float  # likewise


@dataclass(frozen=True, slots=True)
class Phrase:
    start: int  # in frames, from the clip's start
    end: int | None  # None if the model has not closed it
    token_ids: list[int]


class Whisper:
    def __init__(self, model: ModelSpec, tokenizer: Tokenizer) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        added = tokenizer.get_added_vocab()
        if "<|startoftranscript|>" not in added:
            raise ValueError("`task: transcribe` needs a model of Whisper's family")
        self._tokenizer = tokenizer
        self._added: dict[str, int] = added
        self._names: dict[str, str] = LANGUAGES
        self._codes: dict[str, str] = TO_LANGUAGE_CODE | {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl"}
        self._end = int(tokenizer.convert_tokens_to_ids("<|endoftext|>"))
        self._start = self._added["<|startoftranscript|>"]
        self._no_times = self._added["<|notimestamps|>"]
        self._no_speech = self._no_times - 1  # releases differ in its name
        self._first_time = self._no_times + 1

        self.is_multilingual = self._end >= _FIRST_MULTILINGUAL_END
        codes = list(LANGUAGES) if self.is_multilingual else ["en"]
        self._languages = {code: self._added[f"<|{code}|>"] for code in codes if f"<|{code}|>" in added}
        self._bias = dict.fromkeys([*_suppressed_by(model), self._no_times], _SUPPRESSED)
        times = range(self._first_time, self._first_time + _TIMES, 2)
        self._bias_with_times = self._bias | dict.fromkeys(times, _TIME_BIAS)

    def language_code(self, given: str) -> str:
        """Read a language's code, with or without a region, or its name in English."""
        name = given.strip().lower()
        code = name.replace("_", "-").partition("-")[0]
        code = self._codes.get(code, code)
        if code not in self._languages:
            raise invalid("language", f"this model knows {', '.join(sorted(self._languages))}")
        return code

    def language_name(self, code: str) -> str:
        return self._names[code]

    def hint_of(self, prompt: str) -> tuple[list[int], bool]:
        """Return the tokens of a caller's prompt, and whether its start had to be cut off."""
        text = prompt.strip().replace("<|", "< |")  # a caller's text is never one of Whisper's own tokens
        if not text:
            return [], False
        token_ids = self._tokenizer.encode(f" {text}", add_special_tokens=False)
        return [self._added["<|startofprev|>"], *token_ids[-_LONGEST_HINT:]], len(token_ids) > _LONGEST_HINT

    def probing(self, samples: bytes, detects_voice: bool) -> Listening:
        wanted = [self._no_speech, *self._languages.values()]
        settings = {"max_tokens": 1, "temperature": 0, "logprobs": len(wanted), "logprob_token_ids": wanted}
        return Listening(samples, [self._start], settings, detects_voice=detects_voice)

    def probe_in(self, heard: Heard) -> Probe:
        logprobs = heard.asked_logprobs
        language = max(self._languages, key=lambda code: logprobs[self._languages[code]])
        return Probe(language, math.exp(logprobs[self._no_speech]), heard.voice)

    def listening(
        self, samples: bytes, hint: list[int], language: str, translates: bool, has_times: bool, temperature: float
    ) -> Listening:
        prompt = [*hint, self._start]
        if self.is_multilingual:
            prompt += [self._languages[language], self._task(translates)]
        prompt.append(self._first_time if has_times else self._no_times)
        settings = {
            "max_tokens": _WINDOW - len(prompt),
            "temperature": temperature,
            "logprobs": 0,
            "logit_bias": self._bias_with_times if has_times else self._bias,
        }
        return Listening(samples, prompt, settings)

    def detecting(self, samples: bytes, translates: bool) -> Listening:
        """Return a job in which the model writes the rest of its own prompt, and so names the language on its way.

        That spares a second pass over the sound. The bias leaves it one task, and no first time to begin with.
        """
        bias = self._bias | dict.fromkeys(range(self._first_time, self._first_time + _FIRST_TIMES), _SUPPRESSED)
        bias |= {self._task(not translates): _SUPPRESSED, self._no_speech: _SUPPRESSED}
        bias |= {self._task(translates): 0, self._no_times: 0}
        settings = {"max_tokens": _WINDOW - 1, "temperature": 0, "logprobs": 0, "logit_bias": bias}
        return Listening(samples, [self._start], settings, unscored=_OWN_PROMPT)

    def detected_in(self, heard: Heard, translates: bool) -> tuple[str, Heard] | None:
        """Return the language and the reply proper, or None if the model has written another prompt than ours."""
        for code, token_id in self._languages.items():
            if heard.token_ids[:_OWN_PROMPT] == [token_id, self._task(translates), self._no_times]:
                return code, replace(heard, token_ids=heard.token_ids[_OWN_PROMPT:])
        return None

    def _task(self, translates: bool) -> int:
        return self._added["<|translate|>" if translates else "<|transcribe|>"]

    def phrases_in(self, token_ids: Sequence[int]) -> tuple[list[Phrase], int | None]:
        """Return a reply's phrases. If it has opened one more and then stopped, return where that one begins too.

        vLLM does not hold the model to the rules for times, so they may be missing or go backwards.
        """
        phrases = []
        start = 0
        words: list[int] = []
        opened_at = None
        for token_id in token_ids:
            if token_id < self._end:
                words.append(token_id)
                opened_at = None
            elif token_id >= self._first_time:
                time = max(token_id - self._first_time, start)
                if words:
                    phrases.append(Phrase(start, time, words))
                    words = []
                elif phrases:
                    opened_at = time
                start = time
        if words:
            phrases.append(Phrase(start, None, words))
        return phrases, opened_at

    def text_of(self, token_ids: Sequence[int]) -> str:
        words = [token_id for token_id in token_ids if token_id < self._end]
        return str(self._tokenizer.backend_tokenizer.decode(words))


def compression_ratio(text: str) -> float:
    data = text.encode()
    return len(data) / len(zlib.compress(data))


def is_looping(text: str) -> bool:
    return compression_ratio(text) > _LOOP_RATIO


def seconds_of(frames: int) -> float:
    return frames / FRAMES_A_SECOND


def _suppressed_by(model: ModelSpec) -> list[int]:
    """Return the tokens that the model's makers forbid, such as those with which it would describe noises."""
    if "://" in model.source:
        return []
    file = find_file(model.source, "generation_config.json", revision=model.engine.get("revision"), **model.hub_options)
    if file is None:
        return []
    return list(orjson.loads(file.read_bytes()).get("suppress_tokens") or [])
