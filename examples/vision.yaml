# A model that reads images: make serve CONFIG=examples/vision.yaml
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
      models:
        - name: vision
          source: HuggingFaceTB/SmolVLM-256M-Instruct
          # For a CPU: one tile an image in place of up to 17, and no trial run at start. A GPU needs neither.
          engine:
            mm_processor_kwargs: {do_image_splitting: false}
            skip_mm_profiling: true
