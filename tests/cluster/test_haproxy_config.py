"""Serve's own HAProxy, started from the adapted template."""

import asyncio

import httpx
from ray.serve._private import haproxy
from ray.serve.config import HTTPOptions

from deployments.cluster.haproxy_config import adapted
from tests.support.server import free_port


def test_a_proxy_that_has_no_route_yet_asks_its_clients_to_try_again(tmp_path, monkeypatch):
    monkeypatch.setattr(haproxy, "HAPROXY_CONFIG_TEMPLATE", adapted(haproxy.HAPROXY_CONFIG_TEMPLATE))
    port = free_port()
    config = haproxy.HAProxyConfig(
        http_options=HTTPOptions(host="127.0.0.1", port=port),
        socket_path=str(tmp_path / "admin"),
        server_state_base=str(tmp_path),
        server_state_file=str(tmp_path / "state"),
        metrics_port=free_port(),
        stats_port=free_port(),
    )

    async def ask():
        proxy = haproxy.HAProxyApi(config, config_file_path=str(tmp_path / "haproxy.cfg"))
        await proxy.start()
        try:
            async with httpx.AsyncClient(trust_env=False) as client:
                return await client.post(f"http://127.0.0.1:{port}/v1/chat/completions")
        finally:
            await proxy.stop()

    reply = asyncio.run(ask())
    assert reply.status_code == 503
    assert reply.json()["error"]["message"] == "The gateway is starting."


def test_the_template_still_has_the_places_for_our_deadlines():
    template = adapted(haproxy.HAPROXY_CONFIG_TEMPLATE)
    assert template.count("option srvtcpka") == 1
    assert template.count("check tcp-ut") == 1
