"""`make accuracy`: how many tool calls are right on real weights, through raygate and through `vllm serve`."""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from benchmarks.accuracy.leaderboard import is_right, sample
from gateway.conversation import arguments_object
from tests.support.server import Server, free_port
from tests.support.vllm_serve import VllmServe

MODEL = "ibm-granite/granite-4.0-350m"
VLLM, RAYGATE, HELD = "vllm serve", "raygate", "raygate, strict tools"
OUTCOMES = ["right", "wrong", "unusable", "error"]
_AT_ONCE = 20


def ask(url, case, is_strict=False):
    tools = case.tools
    if is_strict:
        tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in tools]
    request = {"model": "chat", "messages": case.messages, "tools": tools, "temperature": 0, "max_tokens": 400}
    request["return_token_ids"] = True  # so that the saved replies show what the model wrote
    return httpx.post(f"{url}/v1/chat/completions", json=request, timeout=1800, trust_env=False).json()


def outcome_of(case, reply):
    """A call is unusable if it comes as a success, and yet a client cannot run it. So is one that comes as text."""
    if "error" in reply:
        return "error"
    (choice,) = reply["choices"]
    if choice["finish_reason"] == "length":
        return "wrong"
    functions = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    calls = [(function["name"], arguments_object(function["arguments"])) for function in functions]
    if any(arguments is None for _, arguments in calls):
        return "unusable"
    if "<tool_call>" in (choice["message"]["content"] or ""):
        return "unusable"
    return "right" if is_right(case, calls) else "wrong"


def measure(name, answer, cases, folder):
    started = time.monotonic()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        replies = list(pool.map(answer, cases))
    seconds = time.monotonic() - started
    rows = []
    for case, reply in zip(cases, replies, strict=True):
        rows.append({"id": case.id, "outcome": outcome_of(case, reply), "reply": reply})
    (folder / f"{name}.json").write_text(json.dumps(rows))
    counts = Counter(row["outcome"] for row in rows)
    print(f"{name:24}" + "".join(f"{counts[outcome]:>10}" for outcome in OUTCOMES) + f"{seconds:>10.0f}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(prog="make accuracy ARGS=")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--only", nargs="+", choices=[VLLM, RAYGATE, HELD], default=[VLLM, RAYGATE])
    parser.add_argument("--out", type=Path, default="build/accuracy", help="for every reply and its outcome")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = sample(options.cases, options.seed)

    print(f"{len(cases)} cases on {MODEL}")
    print(" " * 24 + "".join(f"{heading:>10}" for heading in [*OUTCOMES, "seconds"]), flush=True)
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        words = [MODEL, "--served-model-name", "chat", "--port", port]
        if {RAYGATE, HELD} & {*options.only}:
            with Server({"port": port}, folder, words) as server:
                server.wait_until_ready()
                for name in (RAYGATE, HELD):
                    if name in options.only:
                        answer = partial(ask, server.url, is_strict=name == HELD)
                        counts[name] = measure(name, answer, cases, options.out)
        if VLLM in options.only:
            flags = {"enable_auto_tool_choice": True, "tool_call_parser": "granite4"}
            with VllmServe({"name": "chat", "source": MODEL}, folder, flags) as server:
                server.wait_until_ready()
                counts[VLLM] = measure(VLLM, partial(ask, server.url), cases, options.out)

    if RAYGATE in counts and counts[RAYGATE]["unusable"]:
        sys.exit("raygate gave a call that cannot be used.")
    if {RAYGATE, VLLM} <= counts.keys() and counts[RAYGATE]["right"] < counts[VLLM]["right"]:
        sys.exit("raygate got fewer calls right than vLLM.")


if __name__ == "__main__":
    main()
