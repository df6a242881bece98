# The models of retrieval.py: make serve CONFIG=examples/retrieval.yaml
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
    args:
      # On a machine with GPUs the three share one. With none, `gpus` has no effect.
      models:
        - {name: embed, task: embed, source: sentence-transformers/all-MiniLM-L6-v2, gpus: 0.2}
        - {name: rerank, task: rerank, source: cross-encoder/ms-marco-MiniLM-L6-v2, gpus: 0.2}
        - {name: chat, source: HuggingFaceTB/SmolLM2-135M-Instruct, gpus: 0.6}
