"""A real OpenID Connect server, from which a test gets its tokens as an application does."""

import threading
from datetime import timedelta

import httpx
import oidc_provider_mock
from werkzeug.serving import make_server
from yarl import URL

from tests.support.server import free_port

_CALLBACK = "http://127.0.0.1/callback"  # it is never called


class Provider:
    def __init__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.paths = []
        self.is_down = False
        self.rotate_keys()
        self._server = make_server("127.0.0.1", port, self._serve, threaded=True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def rotate_keys(self, token_life_s=3600):
        self._app = oidc_provider_mock.app(access_token_max_age=timedelta(seconds=token_life_s))

    def token(self, subject, audience="raygate", **claims):
        with httpx.Client(base_url=self.url, trust_env=False) as http:
            http.put(f"/users/{subject}", json=claims).raise_for_status()
            asked = {"client_id": audience, "redirect_uri": _CALLBACK, "response_type": "code", "scope": "openid"}
            back = http.post("/oauth2/authorize", params=asked, data={"sub": subject}).headers["location"]
            grant = {"grant_type": "authorization_code", "code": URL(back).query["code"], "redirect_uri": _CALLBACK}
            return http.post("/oauth2/token", data=grant, auth=(audience, "secret")).json()["id_token"]

    def _serve(self, environ, start_response):
        self.paths.append(environ["PATH_INFO"])
        if self.is_down:
            start_response("503 Service Unavailable", [])
            return []
        return self._app(environ, start_response)
