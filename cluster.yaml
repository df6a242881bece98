# A Ray cluster on AWS: a CPU head for the ingress, and GPU workers that come and go with the models' replicas.
# Run `ray up cluster.yaml` in the checkout. docs/operating/clusters.md leads from here to a first request.
cluster_name: raygate
auth_mode: token
max_workers: 6
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  # No node gets a public address, so run `ray up` from inside the VPC or over a VPN. The subnets need a NAT gateway.
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {ingress: 8}
    node_config: &node
      InstanceType: m7i.2xlarge
      # Ubuntu 24.04 with NVIDIA's driver. An image's id differs by region: docs/operating/clusters.md prints yours.
      ImageId: ami-REPLACE-ME
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3, Encrypted: true}}
  one_gpu:
    min_workers: 0
    max_workers: 4
    resources: {GPU: 1, "accelerator_type:L40S": 1}
    node_config: {<<: *node, InstanceType: g6e.2xlarge}
  four_gpus:
    min_workers: 0
    max_workers: 2
    resources: {GPU: 4, "accelerator_type:L40S": 1}
    node_config: {<<: *node, InstanceType: g6e.12xlarge}

# raygate is on no package index, so every node installs this checkout.
file_mounts:
  ~/raygate: .
# From the head to each new worker, if it is there. `make aws-token` puts it on the head.
cluster_synced_files: [~/.cache/huggingface/token]
rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=600 g++ make python3-dev python3-venv
  - mkdir -p ~/.cache/huggingface
  # The head too, since the ingress uses vLLM's parsers.
  - make -C ~/raygate install DEVICE=gpu
  - grep -q raygate/.venv ~/.bashrc || echo 'export PATH=~/raygate/.venv/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - ~/raygate/.venv/bin/python -m pip install --quiet boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # With Ray's five failed checks, a network outage of 30 seconds can end every worker, since TCP is slow to try again.
  - >-
    ulimit -n 65536; RAY_health_check_failure_threshold=7 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
