"""This module lists the variables that raygate gives to Serve's controller. It must not import Ray."""

CONTROLLER_HOOK = "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"
OUR_HOOK = "deployments.cluster.controller_hook.install"

FAST_PATH = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # HAProxy reloads when a model is added or removed. Its old process must outlast the longest request.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # HAProxy would send each URL, which may hold a key, to syslog. This is the discard port.
    "RAY_SERVE_HAPROXY_LOG_TARGET": "127.0.0.1:9",
}
# A rendered file has these, and a Serve file without them gets them from `raygate serve`.
RECOVERY = {
    CONTROLLER_HOOK: OUR_HOOK,
    # Each Ray worker lowers its own priority by this as it starts, by default 15, and cannot raise it again.
    "RAY_worker_niceness": "0",
    # A new head kills a replica whose settings it cannot fetch in 30 s. Over 100 KiB they would take Ray's object
    # store, which can be slower than that to learn of the new head.
    "RAY_max_direct_call_object_size": str(8 << 20),
    # Serve would let a frozen replica finish its requests, which it never does.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # A dead HAProxy is replaced after three checks, which are 10 s apart by default.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "5",
    # HAProxy stops sending requests to a silent host after two checks, which are 5 s apart by default.
    "RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER": "2s",
    # This allows as many as the limit on open files. With Serve's 4,096, idle connections could lock every caller out.
    "RAY_SERVE_HAPROXY_MAXCONN": "0",
    # This drops a client that sends nothing, or reads nothing. It does not run while the client waits for a reply.
    "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "90",
}
