"""The choice of replica, in simulated time."""

import contextlib
import heapq
import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.conversation import Conversation, Delivery, Dialogue, Message, RawPrompts, Sampling
from gateway.routing.affinity import Affinity, Bulletin
from gateway.routing.ranks import Ranks
from gateway.routing.trail import trail_of
from tests.support.agent_traffic import INGRESSES, REPLICAS, PrefixCache, agents, busy_s, score

SYSTEM = Message("system", "Be brief. " * 500)


def trail(*messages, lora=None, **fields):
    return trail_of(Conversation("m", Dialogue(list(messages)), Sampling(), Delivery(), **fields), [], lora)


def affinity_over(replicas):
    affinity = Affinity()
    affinity.hear({replica: {} for replica in replicas})
    return affinity


def send(affinity, marks, replicas, ends=True):
    affinity.began(marks, replica := affinity.choose(marks, replicas))
    if ends:
        affinity.ended(replica)
    return replica


def simulate(traffic):
    names = [f"replica-{index}" for index in range(REPLICAS)]
    caches, bulletins = {name: PrefixCache() for name in names}, {name: Bulletin() for name in names}
    ingresses, served, queue, order = [affinity_over(names) for _ in range(INGRESSES)], [], [], itertools.count()

    def agent(turns):
        for turn in turns:
            now = yield turn.pause_s
            replica = send(ingresses[turn.ingress], turn.trail, names, ends=False)
            bulletins[replica].note(turn.trail, now)
            bulletins[replica].running += 1
            served.append((replica, cached := caches[replica].take(turn.prompt)))
            yield busy_s(turn, cached)
            bulletins[replica].running -= 1
            ingresses[turn.ingress].ended(replica)

    def reports():
        while queue:
            now = yield 0.8
            heard = {name: bulletin.report(now) for name, bulletin in bulletins.items()}
            yield 0.2
            for ingress in ingresses:
                ingress.hear(heard)

    for process in [*map(agent, traffic), reports()]:
        heapq.heappush(queue, (next(process), next(order), process))
    while queue:
        now, _, process = heapq.heappop(queue)
        with contextlib.suppress(StopIteration):
            heapq.heappush(queue, (now + process.send(now), next(order), process))
    return score(traffic, served)


@pytest.mark.parametrize("system_prompts", [1, 12])
def test_agents_find_their_caches_through_any_ingress_and_load_stays_even(system_prompts):
    result = simulate(agents(system_prompts, turns=20))
    assert result["of the ideal"] >= 0.9
    assert result["busiest / mean"] <= 1.25


@pytest.mark.parametrize("opening", [[], [SYSTEM]], ids=["unrelated", "one system prompt"])
def test_prompts_sent_one_at_a_time_spread_over_idle_replicas(opening):
    affinity = affinity_over("ab")
    counts = Counter(send(affinity, trail(*opening, Message("user", str(each))), "ab") for each in range(40))
    assert min(counts["a"], counts["b"]) >= 10


def test_a_burst_of_one_prompt_yields_to_load():
    affinity, marks = affinity_over("abcd"), trail(SYSTEM, Message("user", "Hi"))
    counts = Counter(send(affinity, marks, "abcd", ends=False) for _ in range(400))
    assert (len(counts), max(counts.values()) <= 155) == (4, True)


def test_a_conversation_stays_when_replicas_come_and_moves_once_when_its_own_goes():
    affinity, messages = affinity_over("ab"), [SYSTEM, Message("user", "Hi")]

    def next_turn(replicas):
        affinity.hear({replica: {} for replica in replicas})
        messages.extend([Message("assistant", "Yes?"), Message("user", "Go on")])
        return send(affinity, trail(*messages), replicas)

    first = next_turn("ab")
    assert {next_turn("abcdefgh") for _ in range(5)} == {first}
    assert len({next_turn("abcdefgh".replace(first, "")) for _ in range(5)}) == 1


@given(st.lists(st.text(max_size=5), min_size=3, max_size=9).filter(lambda texts: len(texts) % 2))
def test_a_trail_holds_the_end_of_each_earlier_request(texts):
    messages = [Message("assistant" if place % 2 else "user", text) for place, text in enumerate(texts)]
    assert trail(SYSTEM, *messages).turns[:-1] == trail(SYSTEM, *messages[:-2]).turns


def test_what_keeps_caches_apart_keeps_trails_apart():
    hi = Message("user", "Hi")
    assert len({each.turns[0] for each in (trail(hi), trail(hi, lora="a"), trail(hi, cache_salt="a"))}) == 3


def test_a_raw_prompt_is_known_by_its_whole_blocks():
    short, long = (trail_of(Conversation("m", RawPrompts([]), Sampling(), Delivery()), [*range(n)]) for n in (150, 400))
    assert short.turns[-1] in long.turns


def test_a_conversation_returns_to_its_rank_unless_that_is_crowded():
    def rank_for(*messages):
        with ranks.take(trail(*messages)) as rank:
            return rank

    ranks, openings = Ranks(4), [[SYSTEM, Message("user", f"Task {number}")] for number in range(80)]
    first = [rank_for(*opening) for opening in openings]
    assert [rank_for(*opening, Message("assistant", "Done"), Message("user", "More")) for opening in openings] == first
    assert (set(first), min(Counter(first).values()) >= 10) == ({0, 1, 2, 3}, True)
    with contextlib.ExitStack() as running:
        crowd = Counter(running.enter_context(ranks.take(trail(*openings[0]))) for _ in range(100))
    assert max(crowd.values()) <= 1.5 * 25 + 4
