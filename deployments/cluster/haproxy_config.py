"""This module changes Serve's template of HAProxy's config, where no variable of Serve's can."""

_DEFAULTS = "\ndefaults\n"
_NO_ROUTE = "\nbackend default_backend\n"

# A connection to an ingress whose host is silent ends after 24 s, whether it is idle or has sent something. Health
# checks must connect within their interval, and so give up such a host sooner than they give up a busy ingress.
_DEADLINES = """\
    option srvtcpka
    srvtcpka-idle 2s
    srvtcpka-intvl 2s
    default-server tcp-ut 24s
    timeout check 5s
"""

# HAProxy takes connections before it has heard of any route. A 404 would tell a client not to try again.
_NOT_READY = """\
    {%- if not backends %}
    http-request return status 503 content-type application/json hdr retry-after 1 string '\
{"type": "error", "error": {"type": "api_error", "code": 503, "message": "The gateway is starting."}}'
    {%- endif %}
"""


def adapted(template: str) -> str:
    return template.replace(_DEFAULTS, _DEFAULTS + _DEADLINES).replace(_NO_ROUTE, _NO_ROUTE + _NOT_READY)
