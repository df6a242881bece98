"""Seeded properties of the timeline, the reasons for a cache miss, and the agreement of two models."""

import math
import random
from itertools import pairwise

import pytest

from gateway.conversation import Dialogue, Message, Tool
from gateway.explain.misses import EndedTurn, SeenTurn, miss_of
from gateway.explain.prompt_hashes import anchors_of, common_bytes, hashes_of
from gateway.explain.story import AttemptStory, Failover, Story
from gateway.explain.timeline import timeline_of
from gateway.replay.agreement import Score, greedy_agreement, sampled_agreement

BLOCK = 16


@pytest.mark.parametrize("seed", range(3))
def test_a_timeline_has_no_gap_and_no_overlap_whatever_its_clocks_say(seed):
    chance = random.Random(seed)

    def moment():
        return chance.choice([None, chance.uniform(0, 12)])

    for _ in range(500):
        attempts = []
        for began_s in sorted(chance.uniform(0, 10) for _ in range(chance.randrange(4))):
            pauses = [
                Failover(at_s, "a", "", moment()) for at_s in sorted(chance.sample(range(10), chance.randrange(3)))
            ]
            times = [moment() for _ in range(4)]
            attempts.append(AttemptStory("m", "a", chance.random() < 0.5, began_s, *times, failovers=pauses))
        spans = timeline_of(Story("/", "m", attempts, chance.random(), chance.random()), 10)

        assert (spans[0].start_s, spans[-1].end_s) == (0, 10)
        assert all(span.start_s < span.end_s for span in spans)
        assert all(one.end_s == other.start_s and one.phase != other.phase for one, other in pairwise(spans))


def rendered(dialogue):
    system, *others = dialogue.messages
    return f"{system.text}{dialogue.tools}" + "".join(f"<{message.role}>{message.text}" for message in others)


def seen(dialogue, replica="a", read_at=0):
    text = rendered(dialogue)
    return SeenTurn(hashes_of(dialogue, text, "m"), len(text) // 4, "first", replica, read_at)


def shared_length(one, other):
    return next(
        (at for at, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1), min(len(one), len(other))
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reason", [None, "system_changed", "tools_changed", "messages_changed", "moved", "evicted"])
def test_the_reason_is_what_was_done_to_the_conversation(seed, reason):
    """The engine here keeps the whole blocks that two prompts begin with alike, at four bytes to a token."""
    chance = random.Random(seed)

    def message(role):
        return Message(role, chance.randbytes(chance.randrange(300, 3000)).hex())

    for _ in range(30):
        messages = [message("system"), *map(message, ["user", "assistant"] * chance.randrange(2, 8)), message("user")]
        earlier = Dialogue(messages, [Tool("read")])
        later = Dialogue([*messages, message("assistant"), message("user")], [Tool("read")])
        place = None
        if reason == "system_changed":
            later.messages[0] = message("system")
        elif reason == "tools_changed":
            later.tools.append(Tool("write"))
        elif reason == "messages_changed":
            place = chance.randrange(1, len(messages) - 3)
            later.messages[place] = message(messages[place].role)
        cached = shared_length(rendered(earlier), rendered(later)) // 4 // BLOCK * BLOCK
        if reason in ("moved", "evicted"):
            cached = 0

        first = seen(earlier)
        second = seen(later, "b" if reason == "moved" else "a", read_at=2)
        assert anchors_of(first.hashes, "salt")[0] in anchors_of(second.hashes, "salt")
        assert set(anchors_of(first.hashes, "other")).isdisjoint(anchors_of(second.hashes, "salt"))
        miss = miss_of(EndedTurn(second, [], None, 1, cached, BLOCK), [first])
        if reason is None:
            assert miss is None
        else:
            assert (miss.reason, miss.message) == (reason, place)
            # The text after the last whole step has no hash, and so is not counted.
            uncounted = min(first.tokens, second.tokens) - cached - miss.tokens
            assert 0 <= uncounted <= BLOCK + second.hashes.step_bytes // 2


@pytest.mark.parametrize("seed", range(3))
def test_two_texts_are_known_alike_up_to_one_step_before_they_part(seed):
    chance = random.Random(seed)
    dialogue = Dialogue([Message("user", "")])
    for _ in range(50):
        shared, own, other = (chance.randbytes(chance.choice([10, 5000, 90_000])).hex() for _ in range(3))
        hashes = [hashes_of(dialogue, shared + ending, "m") for ending in ("x" + own, "y" + other)]
        common, _ = common_bytes(*hashes)
        assert 0 <= len(shared) - common < max(hashes[0].step_bytes, hashes[1].step_bytes)


@pytest.mark.parametrize("seed", range(3))
def test_sampled_agreement_is_how_often_two_models_can_draw_the_same_token(seed):
    chance = random.Random(seed)
    weights = [[chance.random() ** 3 for _ in range(8)] for _ in range(2)]
    old, new = ([weight / sum(row) for weight in row] for row in weights)
    drawn = chance.choices(range(8), old, k=20_000)
    old_logprobs = [math.log(old[token]) for token in drawn]

    def agreement(model):
        return sampled_agreement([Score(math.log(model[token]), 0) for token in drawn], old_logprobs, None).overall

    assert agreement(old) == 1
    assert agreement(new) == pytest.approx(sum(map(min, old, new)), abs=0.02)


def test_text_and_calls_are_counted_apart():
    agreement = greedy_agreement([Score(0, rank) for rank in (1, 1, 1, 2)], calls_from=2)
    assert (agreement.of_text, agreement.of_calls, agreement.overall) == (1, 0.5, 0.75)
