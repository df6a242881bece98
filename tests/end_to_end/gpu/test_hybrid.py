"""A hybrid model keeps a recurrent state beside its attention's cache. It has a gateway of its own, and fails alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.gpu.shared import GREEDY, PROMPT, assert_batch_is_paused_and_goes_on, on_first_card, placed
from tests.support.made_up import HYBRID, TOLERANCE, MadeUpModel
from tests.support.server import short_config


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return MadeUpModel(tmp_path_factory.mktemp("hybrid"), **HYBRID)


@pytest.fixture(scope="module")
def server(cards, hybrid, report, tmp_path_factory):
    config = short_config(placed(cards, "hybrid", hybrid, enforce_eager=True))
    with on_first_card(config, cards, tmp_path_factory.mktemp("gpu"), report, "the hybrid model") as server:
        yield server


def test_a_hybrid_model_keeps_each_requests_state_apart(sdk, hybrid):
    def ask(number):
        prompt = [300 + number, *PROMPT * (1 + 12 * number)]
        return sdk.completions.create(model="hybrid", prompt=prompt, max_tokens=50, **GREEDY).choices[0]

    with ThreadPoolExecutor(8) as pool:
        choices = list(pool.map(ask, range(8)))
    assert len({choice.text for choice in choices}) == 8
    for choice in choices:
        assert hybrid.shortfall(choice.prompt_token_ids, choice.token_ids) < TOLERANCE


def test_a_hybrid_model_goes_on_from_a_cached_state(sdk, hybrid):
    prompt = list(range(300, 1500))
    for is_cached in (False, True):
        reply = sdk.completions.create(model="hybrid", prompt=prompt, max_tokens=20, **GREEDY)
        assert bool(reply.usage.prompt_tokens_details.cached_tokens) == is_cached
        assert hybrid.shortfall(prompt, reply.choices[0].token_ids) < TOLERANCE
        prompt += reply.choices[0].token_ids + PROMPT


def test_a_hybrid_models_batch_is_paused_and_goes_on(sdk, cards, hybrid):
    assert_batch_is_paused_and_goes_on(sdk, cards, "hybrid", hybrid)
