# A pure relay, with no local model: make serve CONFIG=examples/relay.yaml
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      RAY_SERVE_HAPROXY_LOG_TARGET: 127.0.0.1:9

http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: raygate
    import_path: deployments.app:build
    deployments:
      - name: ingress
        user_config:
          upstreams:
            llama: {protocol: openai-chat, base_url: "http://127.0.0.1:8080/v1"}
            spare: {protocol: openai-chat, base_url: "http://127.0.0.1:8081/v1", model: small}
          aliases: {"claude-*": llama}
          fallbacks: {llama: [spare]}
