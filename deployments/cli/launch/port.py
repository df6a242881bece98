"""This module lets the ingress of `raygate serve` take connections itself. See `cluster/shared_port.py`."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from deployments.cli.config.serve_file import ServeFile
from deployments.cli.config.serve_variables import CONTROLLER_HOOK, OUR_HOOK
from deployments.cli.launch.environment import cannot_listen
from deployments.cluster.applications import most_replicas, options_of
from deployments.cluster.shared_port import APP_VARIABLE, SOCKET_VARIABLE, Lender
from deployments.util.ports import claim_port
from gateway.config.models import INGRESS

_PLAIN_OPTIONS = {"host", "port"}
_PROXY_SHARES_PORT = "SERVE_SOCKET_REUSE_PORT_ENABLED"


def needs_proxy(file: ServeFile) -> bool:
    """Return whether Serve's proxy must run from the start."""
    schema = file.schema
    variables = dict(os.environ) | file.controller_variables
    if variables.get("RAYGATE_PROXY") == "1":
        return True

    # Only HAProxy can take the port over later, and only our own hook in the controller can tell it to.
    has_haproxy = variables.get("RAY_SERVE_ENABLE_HA_PROXY") == "1" and schema.proxy_location != "Disabled"
    if not has_haproxy or variables.get(CONTROLLER_HOOK, OUR_HOOK) != OUR_HOOK:
        return True

    has_grpc = bool(schema.grpc_options.grpc_servicer_functions)
    has_http_options = bool(schema.http_options.model_fields_set - _PLAIN_OPTIONS)
    has_other_routes = any(app.route_prefix and app.name != file.name for app in schema.applications)
    has_one_ingress = most_replicas(options_of(file.apps[file.name], INGRESS)) == 1
    return has_grpc or has_http_options or has_other_routes or not has_one_ingress


@contextmanager
def lending_port(file: ServeFile) -> Iterator[None]:
    """Hold the gateway's port for its ingress. Start Ray in this block, so that its processes learn of it."""
    if needs_proxy(file):
        yield
        return

    host = file.schema.http_options.host
    port = file.schema.http_options.port
    with tempfile.TemporaryDirectory(prefix="raygate-") as folder, ExitStack() as claims:
        socket_path = f"{folder}/port"
        try:
            claims.enter_context(claim_port(port, host))  # or a gateway that starts meanwhile would share it
            lender = Lender(host, port, socket_path)
        except OSError as error:
            raise cannot_listen(host, port, error) from None
        threading.Thread(target=lender.run, name="port", daemon=True).start()
        os.environ.update({SOCKET_VARIABLE: socket_path, APP_VARIABLE: file.name, _PROXY_SHARES_PORT: "1"})
        yield
