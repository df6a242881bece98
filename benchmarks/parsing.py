"""The adapter's CPU for each token of a call's argument, at two lengths."""

import statistics
import time

from gateway import Postprocessor
from tests.support.families import TOOL_FORMATS, family, function, output
from tests.support.replies import chunks_of, events_of, folded, user

LENGTHS = (500, 5000)
_WRITE = function("write", {"type": "object", "properties": {"text": {"type": "string"}}})


def _call(tools, repeats):
    return output(tools, None, calls=[("write", {"text": 'print("tea")\n' * repeats})])


def _microseconds_a_token(tools, length):
    preprocessor = family(tools)
    prepared = preprocessor.prepare({"model": "m", "messages": user("Go"), "tools": [_WRITE], "stream": True})

    def tokens(repeats):
        return len(preprocessor.tokenizer.encode(_call(tools, repeats)))

    repeats = 100 * length // (tokens(200) - tokens(100))
    said = _call(tools, repeats)
    token_ids = [*preprocessor.tokenizer.encode(said), preprocessor.tokenizer.eos_token_id]
    chunks, reply = chunks_of(token_ids, reason="stop"), Postprocessor(prepared, preprocessor.tokenizer)
    started = time.process_time()
    wire, _ = reply.push_many(chunks)
    spent = time.process_time() - started
    ((_, arguments),) = folded(events_of(wire))[2]
    if arguments.count("tea") != repeats:
        raise RuntimeError(f"{tools} lost part of the argument")
    return 1e6 * spent / len(token_ids)


def run(options, folder):
    print(f"\n{'argument, µs a token':30}{'500 tokens':14}{'5,000 tokens':14}ratio")
    for tools in TOOL_FORMATS:
        short, long = (statistics.median(_microseconds_a_token(tools, each) for _ in range(5)) for each in LENGTHS)
        print(f"{tools:30}{short:<14.1f}{long:<14.1f}{long / short:.2f}")
