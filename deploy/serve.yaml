# `make deploy-files` writes this file from aws.yaml.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_THROUGHPUT_OPTIMIZED: '1'
      RAY_SERVE_ENABLE_HA_PROXY: '1'
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: '3600'
      RAY_SERVE_HAPROXY_LOG_TARGET: 127.0.0.1:9
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.cluster.controller_hook.install
      RAY_worker_niceness: '0'
      RAY_max_direct_call_object_size: '8388608'
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: '1'
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: '1'
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: '5'
      RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 2s
      RAY_SERVE_HAPROXY_MAXCONN: '0'
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: '90'
      RAY_SERVE_HAPROXY_NBTHREAD: '1'
http_options:
  host: 0.0.0.0
  port: 8000
applications:
- name: raygate
  import_path: deployments.app:build
  deployments:
  - name: ingress
    num_replicas: 2
    ray_actor_options:
      num_cpus: 1
      resources:
        ingress: 1
    user_config:
      models:
      - name: chat
        source: Qwen/Qwen3.5-27B-FP8
        tool_parser: qwen3_coder
        reasoning_parser: qwen3
        device: gpu
        accelerator_type: L40S
        engine:
          max_model_len: 65536
          max_num_seqs: 32
      - name: large
        source: Qwen/Qwen3.5-122B-A10B-FP8
        tool_parser: qwen3_coder
        reasoning_parser: qwen3
        device: gpu
        accelerator_type: L40S
        gpus_per_node: 4
        engine:
          tensor_parallel_size: 4
          max_model_len: 131072
          max_num_seqs: 64
      - name: embed
        source: Qwen/Qwen3-Embedding-0.6B
        device: gpu
        gpus: 0.25
        engine:
          max_model_len: 8192
          hf_overrides:
            is_matryoshka: true
      aliases:
        claude-*: large
        gpt-*: large
        gemini-*: large
        text-embedding-*: embed
      keys: []
      queue_timeout_s: 1800
      store:
        url: postgresql://raygate@postgres.internal/raygate
- name: raygate-chat
  route_prefix: null
  import_path: deployments.app:build_model
  args:
    model:
      name: chat
      source: Qwen/Qwen3.5-27B-FP8
      tool_parser: qwen3_coder
      reasoning_parser: qwen3
      device: gpu
      accelerator_type: L40S
      engine:
        max_model_len: 65536
        max_num_seqs: 32
  deployments:
  - name: chat
    max_surge_percent: 100
    autoscaling_config:
      min_replicas: 1
      max_replicas: 3
      target_ongoing_requests: 24
- name: raygate-large
  route_prefix: null
  import_path: deployments.app:build_model
  args:
    model:
      name: large
      source: Qwen/Qwen3.5-122B-A10B-FP8
      tool_parser: qwen3_coder
      reasoning_parser: qwen3
      device: gpu
      accelerator_type: L40S
      gpus_per_node: 4
      engine:
        tensor_parallel_size: 4
        max_model_len: 131072
        max_num_seqs: 64
  deployments:
  - name: large
    autoscaling_config:
      min_replicas: 0
      max_replicas: 2
      target_ongoing_requests: 48
      downscale_delay_s: 1800
- name: raygate-embed
  route_prefix: null
  import_path: deployments.app:build_model
  args:
    model:
      name: embed
      source: Qwen/Qwen3-Embedding-0.6B
      device: gpu
      gpus: 0.25
      engine:
        max_model_len: 8192
        hf_overrides:
          is_matryoshka: true
