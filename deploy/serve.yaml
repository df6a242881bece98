# The Serve config for ../cluster.yaml. docs/deploy.md says what to change.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      RAY_SERVE_HAPROXY_LOG_TARGET: 127.0.0.1:9
proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: raygate
    import_path: deployments.app:build
    args:
      models:
        - name: chat
          source: Qwen/Qwen3.5-27B-FP8
          device: gpu  # `auto` would find none while the workers are at zero
          accelerator_type: L40S
          tool_parser: qwen3_coder
          reasoning_parser: qwen3
          engine: {max_model_len: 65536, max_num_seqs: 32}
        - name: large
          source: Qwen/Qwen3.5-122B-A10B-FP8
          device: gpu
          accelerator_type: L40S
          gpus_per_node: 4
          tool_parser: qwen3_coder
          reasoning_parser: qwen3
          engine: {tensor_parallel_size: 4, max_model_len: 131072, max_num_seqs: 64}
        - name: embed
          task: embed
          source: Qwen/Qwen3-Embedding-0.6B
          device: gpu
          gpus: 0.25
          engine: {max_model_len: 8192, hf_overrides: {is_matryoshka: true}}
    deployments:
      - name: chat
        autoscaling_config: {min_replicas: 1, max_replicas: 3, target_ongoing_requests: 24}
      - name: large
        autoscaling_config: {min_replicas: 0, max_replicas: 2, target_ongoing_requests: 48, downscale_delay_s: 1800}
      - name: ingress
        num_replicas: 2
        # Only the head has this resource, so the ingress keeps no GPU worker alive.
        ray_actor_options: {num_cpus: 1, resources: {ingress: 1}}
        user_config:
          aliases: {"claude-*": large, "gpt-*": large, "gemini-*": large, "text-embedding-*": embed}
          # keys: [...]  # from `make key`. Without them, all who can reach port 8000 are admitted.
          queue_timeout_s: 1800  # a worker's start and a model's download
          store: {url: "postgresql://raygate@postgres.internal/raygate"}
