"""The longest pause of a paced stream while a large PDF is read, on a scripted engine."""

import json
import os
import threading
import time
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import httpx
from PIL import Image

from benchmarks.report import spread
from tests.support.pdfs import asking_about, file_part, from_chromium, joined
from tests.support.scripted import script
from tests.support.scripted_models import scripted_models, write_scripted_models
from tests.support.server import Server, serve_config

_PACE_S = 0.01


def _large_pdf():
    """Return 990 pages of text and a photograph that does not compress."""
    Image.frombytes("RGB", (2400, 2400), os.urandom(3 * 2400 * 2400)).save(photo := BytesIO(), "PDF", quality=95)
    return joined(*[from_chromium("The ferry leaves the north harbour at seven. " * 45)] * 990, photo.getvalue())


def _longest_pause_ms(url, work):
    arrivals = []
    has_begun = threading.Event()
    has_ended = threading.Event()

    def listen():
        messages = [{"role": "user", "content": script(" a", repeat=100_000, pace_s=_PACE_S)}]
        request = {"model": "scripted", "messages": messages, "stream": True}
        with httpx.stream("POST", f"{url}/v1/chat/completions", json=request, timeout=60) as stream:
            for _ in stream.iter_raw():
                arrivals.append(time.perf_counter())
                has_begun.set()
                if has_ended.is_set():
                    return

    listener = threading.Thread(target=listen)
    listener.start()
    has_begun.wait()
    try:
        work()
    finally:
        has_ended.set()
        listener.join()
    return 1000 * max(later - earlier - _PACE_S for earlier, later in pairwise(arrivals))


def run(options, folder):
    pdf = _large_pdf()
    write_scripted_models(Path(folder))
    args = {"models": scripted_models(Path(folder))[1:]}
    rounds = []
    with Server(serve_config(import_path="tests.support.scripted:build", args=args, deployments=[]), folder) as server:
        url = server.wait_until_ready().url
        for number in range(options.rounds):
            request = asking_about("chat", file_part("chat", pdf + b"\n" * number)) | {"model": "scripted"}
            body = json.dumps(request).encode()

            def ask(body=body):
                httpx.post(f"{url}/v1/chat/completions", content=body, timeout=300).raise_for_status()

            row = {"pause with no PDF, ms": _longest_pause_ms(url, lambda: time.sleep(3))}
            for name in ("new", "resent"):
                started = time.perf_counter()
                row[f"pause, {name}, ms"] = _longest_pause_ms(url, ask)
                row[f"request, {name}, s"] = time.perf_counter() - started
            rounds.append(row)
    print(f"991 pages in {len(pdf) / 2**20:.0f} MiB")
    for name in rounds[0]:
        print(f"{name:34}{spread([row[name] for row in rounds])}")
    return {"raygate": rounds}
