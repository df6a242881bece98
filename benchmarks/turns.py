"""Preprocessing the next turn of a long conversation, beside transformers' template and tokenizer."""

import time

from transformers import AutoTokenizer

from benchmarks.report import compare
from gateway import Preprocessor
from tests.support.model_cache import fill_model_cache
from tests.support.server import ROOT
from tests.support.tiny_model import SMOL

TIME = "next turn, ms"
_TOKENS = 100_000


def _timed(work, *arguments, **options):
    started = time.perf_counter()
    return work(*arguments, **options), {TIME: 1e3 * (time.perf_counter() - started)}


def _turns(markers):
    """An agent's short steps, each followed by a file of this project."""
    for file in sorted(file for folder in ("gateway", "deployments") for file in (ROOT / folder).rglob("*.py")):
        text = file.read_text()
        if any(marker in text for marker in markers):  # transformers would read it as a real one
            continue
        yield [
            {"role": "assistant", "content": f"Next I will read {file.name}."},
            {"role": "user", "content": text},
        ]


def run(options, folder):
    fill_model_cache()
    tokenizer = AutoTokenizer.from_pretrained(SMOL, model_max_length=10**9)
    turns = _turns(tokenizer.get_added_vocab())
    preprocessor, request = Preprocessor(tokenizer), {"model": "m", "messages": [{"role": "user", "content": "Go"}]}
    while (count := preprocessor.prepare(request).token_count) < _TOKENS:
        request["messages"] += next(turns)
    print(f"{count} tokens in {len(request['messages'])} messages")
    rounds = {"raygate": [], "from scratch": []}
    for _ in range(options.rounds):
        request["messages"] += next(turns)
        prepared, ours = _timed(preprocessor.prepare, request)
        expected, theirs = _timed(
            tokenizer.apply_chat_template, request["messages"], add_generation_prompt=True, return_dict=False
        )
        if prepared.token_ids != expected:
            raise RuntimeError("the ids differ")
        rounds["raygate"].append(ours)
        rounds["from scratch"].append(theirs)
    return compare(rounds)
