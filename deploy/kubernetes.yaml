# The config inside rayservice.yaml. `make deploy-files` renders it there.
host: 0.0.0.0
models:
  - name: chat
    source: Qwen/Qwen3.5-27B-FP8
    device: gpu  # `auto` would find none while the workers are at zero
    tool_parser: qwen3_coder
    reasoning_parser: qwen3
    replicas: {min: 1, max: 3}
    engine: {max_model_len: 65536, max_num_seqs: 32}
ingress:
  num_replicas: 2
  # Only the pods of the group `ingress` have this resource, so the ingress outlasts the head and keeps no GPU alive.
  ray_actor_options: {num_cpus: 1, resources: {ingress: 1}}
aliases: {"claude-*": chat, "gpt-*": chat, "gemini-*": chat}
keys: []  # This admits nobody. Delete the `[]`, and put the line that `raygate key NAME` prints below.
queue_timeout_s: 1800  # a worker's start and a model's download
# Outside the pods, since a pod's disk is deleted with it. The password goes in the secret, as PGPASSWORD.
store: {url: "postgresql://raygate@postgres/raygate"}
