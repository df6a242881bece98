"""Each function here yields a line for each promise that a schedule has seen broken."""

import itertools
from collections import Counter

from tests.end_to_end.hosts.cluster import WORKERS
from tests.end_to_end.hosts.network import CLIENT

LONGEST_PAUSE_S = 20
_BROKEN_WITHIN_S = 30
_NOTICED_WITHIN_S = 20
_STATUS_WITHIN_S = 40  # with the start of Python, on a busy machine
_TURNED_AWAY_WITHIN_S = 10
_DRAINED_WITHIN_S = 15  # with the start of Python
_UNWRITTEN_S = 3


def _path_trouble(call, timeline):
    """Return when the call's client could not have heard from its ingress."""
    spans = timeline.trouble(CLIENT, call.entry)
    if call.ingress:
        return spans + timeline.trouble(call.entry, call.ingress)

    # It got no reply, so either ingress may have had it. But a proxy must soon stop using one that it cannot reach.
    troubles = [timeline.trouble(call.entry, worker) for worker in WORKERS]
    has_no_other = all(any(span.overlaps(call.began, call.ended) for span in trouble) for trouble in troubles)
    for span in itertools.chain(*troubles):
        if has_no_other or call.began < span.began + _TURNED_AWAY_WITHIN_S:
            spans.append(span)
    return spans


def broken_replies(calls, timeline):
    for call in calls:
        has_lost_ingress = any(span.overlaps(call.began - 1, call.ended) for span in _path_trouble(call, timeline))
        if not call.expected.startswith(call.text):
            yield f"wrong text {call.text}: {call}"
        elif call.is_whole:
            continue
        elif call.break_ == "hung":
            yield f"hung: {call}"
        elif call.status == 404:
            yield f"a 404: {call}"
        elif not call.break_ and not call.error:
            yield f"ended as if whole: {call}"
        elif call.break_ == "ClientConnectorError" and timeline.is_draining(call.entry, call.began, call.ended):
            continue  # A drained node's port is closed.
        elif not has_lost_ingress and not _is_refused_for_store(call, timeline):
            yield f"failed with no need: {call}"


def _is_refused_for_store(call, timeline):
    is_refused = call.key == "live" and call.status == 503 and call.ingress
    return is_refused and not timeline.is_sound(call.ingress, "db", call.began - _NOTICED_WITHIN_S, call.ended)


def late_breaks(calls, timeline):
    """A proxy that still reaches its client must end a connection whose ingress is gone."""
    for call in calls:
        has_had_ingress = call.ingress or not call.is_whole  # Otherwise it has waited for one, in the fallback proxy.
        if has_had_ingress and timeline.is_sound(CLIENT, call.entry, call.began, call.ended):
            for span in _path_trouble(call, timeline):
                if min(span.ended, call.ended) - max(span.began, call.began) > _BROKEN_WITHIN_S:
                    yield f"stayed open with no ingress: {call}"


def longest_pause(call, timeline):
    """Return the longest wait for text, leaving out the times at which the client could not hear its ingress.

    Each ingress has a replica on its own host and one on the other, so it can always reach one.
    """
    trouble = _path_trouble(call, timeline)
    longest = 0
    for start, end in itertools.pairwise([call.began, *call.arrivals, call.ended]):
        for span in sorted(trouble, key=lambda span: span.began):
            if span.overlaps(start, end):
                longest = max(longest, span.began - start)
                start = span.ended
        longest = max(longest, end - start)
    return longest


def long_pauses(calls, timeline):
    for call in calls:
        pause_s = longest_pause(call, timeline)
        if pause_s > LONGEST_PAUSE_S:
            yield f"paused for {pause_s:.0f} s: {call}"


def calls_to_drained(calls, timeline):
    for call in calls:
        for node, span in timeline.drains:
            (lost,) = [lost for host, lost in timeline.losses if host == node]
            if call.ingress == node and span.began + _DRAINED_WITHIN_S < call.began < lost.began:
                yield f"went to a drained ingress: {call}"


def wrong_results(work):
    counts = Counter(user for user, _, _ in work.results)
    for user in work.expected:
        if counts[user] != 1:
            yield f"{counts[user]} results for {user}"
    for user, text, _ in work.results:
        if text != work.expected[user]:
            yield f"wrong text {text} for {user}"


def wrong_usage(calls, work, billed, timeline):
    """`billed` has the input and output tokens of each end user."""
    for call in calls:
        usage = billed.get(call.user)
        if not call.is_whole:
            # Its client was told nothing. A relayed stream that was cut is estimated, and a local one counted.
            if usage and call.model == "scripted" and usage[1] > len(call.expected) + 1:
                yield f"billed {usage} for less: {call}"
        elif usage != call.usage and not (usage is None and _may_be_unwritten(call, timeline)):
            yield f"billed {usage}: {call}"

    for stranger in billed.keys() - work.expected.keys() - {call.user for call in calls}:
        if billed[stranger] != (0, 0):
            yield f"billed {billed[stranger]} for nobody's request, as {stranger!r}"

    for user, _, told in work.results:
        if billed.get(user) != told:
            yield f"billed {billed.get(user)} for the stored result of {user}, which says {told}"


def _may_be_unwritten(call, timeline):
    """Tell whether its ingress was lost before it had a chance to write."""
    for host, lost in timeline.losses:
        if host == call.ingress and not timeline.is_draining(host, call.began, lost.began):
            outages = [span for span in timeline.trouble(host, "db") if span.overlaps(0, lost.began)]
            if any(span.overlaps(call.ended, call.ended + _UNWRITTEN_S) for span in outages):
                return True
    return False


def false_health(readings, timeline):
    for reading in readings:
        window = (reading.began - _NOTICED_WITHIN_S, reading.ended)
        ingress = reading.ingress
        if not timeline.is_sound(ingress, ingress, *window) or timeline.is_draining(ingress, *window):
            continue

        least, most = _replica_bounds(ingress, window, timeline)
        if not least <= reading.report["ready_replicas"]["scripted"] <= most:
            yield f"not {least} to {most} replicas: {reading}"
        if reading.status != 200:
            yield f"unhealthy while it served: {reading}"
        if timeline.is_cut(ingress, "db", *window) and reading.report["store"] != "down":
            yield f"the store was down: {reading}"
        if timeline.is_sound(ingress, "db", *window) and reading.report["store"] != "ok":
            yield f"the store was up: {reading}"


def _replica_bounds(observer, window, timeline):
    least = 0
    most = len(WORKERS)
    for worker in WORKERS:
        if timeline.is_cut(observer, worker, *window):
            most -= 1
        elif timeline.is_sound(observer, worker, *window) and not timeline.is_draining(worker, *window):
            least += 1
    return least, most


def false_status(readings, timeline):
    for reading in readings:
        window = (reading.began - _NOTICED_WITHIN_S, reading.ended)
        if reading.ended - reading.began > _STATUS_WITHIN_S:
            yield f"took {reading.ended - reading.began:.0f} s: {reading}"
        elif timeline.is_cut(reading.node, "head", reading.began, reading.ended):
            if "head" not in reading.complaint:
                yield f"the head was gone: {reading}"
        elif timeline.is_sound(reading.node, "head", *window):
            yield from _false_report(reading, window, timeline)


def _false_report(reading, window, timeline):
    if reading.report is None:
        yield f"no report: {reading}"
        return

    least, most = _replica_bounds(reading.node, window, timeline)
    if not least <= reading.report["models"][0]["replicas"] <= most:
        yield f"not {least} to {most} replicas: {reading}"

    kinds = {problem["kind"] for problem in reading.report["problems"]}
    if most < len(WORKERS) and "node" not in kinds:
        yield f"a node was silent: {reading}"
    asked = [worker for worker in WORKERS if timeline.is_sound(reading.node, worker, *window)]
    if any(timeline.is_cut(worker, "db", *window) for worker in asked) and "store" not in kinds:
        yield f"the store was down: {reading}"
    if all(timeline.is_sound(worker, "db", *window) for worker in WORKERS) and "store" in kinds:
        yield f"the store was up: {reading}"
