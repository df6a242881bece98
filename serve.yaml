# A Ray Serve file with everything in one application, which plain `serve run` takes too.
# For a config of your own, start from the shorter ones in examples/. docs/operating/clusters.md compares the forms.
controller_options:
  runtime_env:
    env_vars:
      # The fast path. Without these two the gateway works, slower.
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      # One thread carries more tokens than an ingress replica makes, at less CPU than Serve's four.
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      # HAProxy's old process must outlast the longest request after a reload.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # HAProxy would send each URL, which may hold a key, to syslog. This is the discard port.
      RAY_SERVE_HAPROXY_LOG_TARGET: 127.0.0.1:9
      # The hook spares replicas that are only cut off, empties a drained node at once, and gives HAProxy deadlines.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.cluster.controller_hook.install
      # Ray would run replicas and their engines at a lower priority than its own dashboard.
      RAY_worker_niceness: "0"
      # A new head must get each replica's settings directly, or it may kill the replica.
      RAY_max_direct_call_object_size: "8388608"
      # These replace frozen replicas and a dead HAProxy soon, and keep idle connections from locking callers out.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "5"
      RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 2s
      RAY_SERVE_HAPROXY_MAXCONN: "0"
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "90"

http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: raygate
    import_path: deployments.app:build
    # Changing these restarts every deployment.
    args:
      models:
        - name: chat
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          # SmolLM2's own template ignores tools. Remove this line for another model.
          chat_template: raygate:smollm2-tools
    deployments:
      - name: ingress
        # `raygate apply` changes these with no restart.
        user_config:
          aliases:
            gpt-4o-mini: chat
