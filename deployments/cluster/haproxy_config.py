"""This module changes Serve's template of HAProxy's config, where no variable of Serve's can."""

_DEFAULTS = "\ndefaults\n"
_SERVER = "\n    server {{ server.name }} {{ server.host }}:{{ server.port }} check"
_NO_ROUTE = "\nbackend default_backend\n"

# A connection to an ingress ends when that one's host has been silent for 8 s. If the link has failed in only one
# direction, that takes up to three times as long, since each packet that the ingress sends again restarts the wait.
# With `timeout check`, a health check must connect within its interval, while a busy ingress has longer to answer.
_DEADLINES = """\
    option srvtcpka
    srvtcpka-idle 2s
    srvtcpka-intvl 1s
    timeout check 5s
"""
_UNANSWERED_LIMIT = " tcp-ut 8s"  # A server does not inherit this from `default-server`.

# HAProxy takes connections before it has heard of any route. A 404 would tell a client not to try again.
_NOT_READY = """\
    {%- if not backends %}
    http-request return status 503 content-type application/json hdr retry-after 1 string '\
{"type": "error", "error": {"type": "api_error", "code": 503, "message": "The gateway is starting."}}'
    {%- endif %}
"""


def adapted(template: str) -> str:
    template = template.replace(_DEFAULTS, _DEFAULTS + _DEADLINES)
    template = template.replace(_SERVER, _SERVER + _UNANSWERED_LIMIT)
    return template.replace(_NO_ROUTE, _NO_ROUTE + _NOT_READY)
