"""The replica orders its engine's queue by the requests' keys, which the ingress tells it."""

import pytest

from tests.support.keys import bearer, key


@pytest.mark.parametrize(("names", "priorities"), [(["ann"], [0, 0, 0]), (["ann", "bob"], [1, 2, 3])])
def test_each_sequence_has_a_place_if_there_is_another_key(
    server, http, set_user_config, monkeypatch, names, priorities
):
    llm = server.handles["scripted"].target._engine._llm
    generate = llm.generate
    seen = []

    def note_and_generate(*arguments, priority, **named):
        seen.append(priority)
        return generate(*arguments, **named)

    monkeypatch.setattr(llm, "generate", note_and_generate)
    set_user_config(keys=[key(name) for name in names])
    request = {"model": "scripted", "prompt": "a", "n": 3}
    assert http.post("/v1/completions", json=request, headers=bearer("ann")).status_code == 200
    assert seen == priorities
