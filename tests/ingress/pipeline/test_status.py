"""What `/health` and `/admin/status` say while a part of the gateway is away."""

from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from deployments.cluster.replica_status import Replicas, controller_unavailable
from deployments.engine.vllm_engine import Engine
from gateway.config.models import PrefillSpec
from tests.support.keys import bearer, key
from tests.support.releases import as_release
from tests.support.server import eventually, free_port

WHOLE = Replicas(ready=1, wanted=True, is_changing=False, is_deploying=False)


@pytest.fixture
def with_prefill(server, monkeypatch):
    model = server.service.catalog.local.in_use["scripted"]
    monkeypatch.setattr(model, "spec", model.spec.model_copy(update={"prefill": PrefillSpec()}))


@pytest.mark.parametrize("was_asked_before", [False, True])
@pytest.mark.parametrize(("is_deploying", "status"), [(False, 200), (True, 503)])
def test_an_earlier_check_changes_no_verdict_on_a_prefill_pool(
    server, http, with_prefill, monkeypatch, was_asked_before, is_deploying, status
):
    monkeypatch.setitem(server.replicas.last, "scripted:prefill", WHOLE)
    if was_asked_before:
        assert http.get("/health").status_code == 200
    server.replicas.last["scripted:prefill"] = replace(WHOLE, ready=0, is_deploying=is_deploying)
    health = http.get("/health")
    assert health.status_code == status
    assert "no ready prefill replica" in health.text


@pytest.fixture
def unused_model(server, monkeypatch):
    """Gives a model that no request has used yet."""
    model = server.service.catalog.local.in_use["scripted"]
    monkeypatch.setattr(model, "last_facts", None)
    return model


@pytest.mark.parametrize("path", ["/health", "/admin/status"])
def test_both_routes_say_what_is_off_on_a_replicas_untested_vllm(
    server, http, unused_model, monkeypatch, tmp_path, path
):
    replica = server.handles["scripted"].target
    with as_release("0.99.0", tmp_path):
        monkeypatch.setattr(replica, "_engine", Engine(replica._engine._llm))
    reply = http.get(path)
    assert reply.status_code == 200
    assert reply.text.count("vLLM 0.99.0 is not a release that raygate was tested on") == 1


def test_the_ingresss_own_vllm_is_not_taken_for_a_replicas(http, unused_model, tmp_path):
    with as_release("0.99.0", tmp_path):
        assert "0.99.0" not in http.get("/health").text
        assert http.get("/admin/status").json()["problems"] == []


def test_neither_route_wakes_a_model_that_has_no_replica(server, http, unused_model, monkeypatch):
    monkeypatch.setitem(server.replicas.last, "scripted", replace(WHOLE, ready=0, wanted=False))
    assert http.get("/health").status_code == 200
    assert http.get("/admin/status").status_code == 200
    assert unused_model.last_facts is None


def test_both_routes_answer_without_the_controller(server, http, monkeypatch):
    monkeypatch.setattr(server.replicas, "read", AsyncMock(side_effect=controller_unavailable()))
    assert http.get("/health").status_code == 200
    (problem,) = http.get("/admin/status").json()["problems"]
    assert problem["message"].startswith("Serve's controller does not answer.")


def test_the_models_are_described_without_the_controller(server, http, monkeypatch):
    monkeypatch.setitem(server.replicas.last, "scripted", replace(WHOLE, app="raygate"))
    monkeypatch.setattr(server.replicas, "read", AsyncMock(side_effect=controller_unavailable()))
    assert http.get("/props").status_code == 200


def test_the_status_says_why_the_store_is_down(server, http):
    server.configure(store={"url": f"postgresql://raygate@127.0.0.1:{free_port()}/none"})
    (problem,) = eventually(lambda: http.get("/admin/status").json()["problems"])
    assert problem["kind"] == "store"
    assert "Connection refused" in problem["message"]


def test_the_status_says_that_the_limiter_is_out_of_reach(server, http, monkeypatch):
    server.configure(keys=[key("ann", admin=True)])
    monkeypatch.setattr(type(server.service.accounting.limits), "problem", "it has not answered for 9 s")
    (problem,) = http.get("/admin/status", headers=bearer("ann")).json()["problems"]
    assert problem["message"] == "The rate limiter is out of reach: it has not answered for 9 s."
