# raygate on Kubernetes, under the KubeRay operator. docs/operating/clusters.md says what to change.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raygate
spec:
  excludeHeadPodFromServeSvc: true  # so that no stream passes through the head, and ends with it
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    # With its state in redis.yaml's Redis, a new head takes over the workers, which serve on meanwhile.
    gcsFaultToleranceOptions:
      redisAddress: raygate-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: raygate-redis, key: password}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # so that no replica runs here
      template:
        spec:
          securityContext: &owner {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}  # the image's user
          volumes: &volumes
            # From model-cache.yaml. Without it, every new pod would download its model again.
            - {name: models, persistentVolumeClaim: {claimName: raygate-models}}
            # Ray and an engine's workers talk through /dev/shm, of which a container gets only 64 MiB.
            - {name: shared-mem, emptyDir: {medium: Memory}}
          containers:
            - name: head
              image: &image registry.example.com/raygate:0.1.0
              envFrom: &secrets  # PGPASSWORD, HF_TOKEN and upstreams' keys
                - secretRef: {name: raygate, optional: true}
              env:
                # With Ray's five failed checks, a network outage of 30 seconds can end every worker.
                - {name: RAY_health_check_failure_threshold, value: "7"}
              volumeMounts: &mounts
                - {name: models, mountPath: /home/ray/.cache/huggingface}
                - {name: shared-mem, mountPath: /dev/shm}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: ingress
        replicas: 2
        minReplicas: 2
        maxReplicas: 4  # An update runs the new ingress replicas beside the old.
        rayStartParams:
          resources: '"{\"ingress\": 1}"'
        template:
          metadata:
            labels: &ingress {app: raygate-ingress}
          spec:
            securityContext: *owner
            volumes: *volumes
            topologySpreadConstraints:
              - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: *ingress}}
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                env: &variables
                  # A worker exits when it has had no head for this long. A new head may need a machine and the image.
                  - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "1800"}
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "3", memory: 8Gi}
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *owner
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                env: *variables
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
  # `make deploy-files` writes the rest of this file from kubernetes.yaml.
  serveConfigV2: |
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
            engine:
              max_model_len: 65536
              max_num_seqs: 32
          aliases:
            claude-*: chat
            gpt-*: chat
            gemini-*: chat
          keys: []
          queue_timeout_s: 1800
          store:
            url: postgresql://raygate@postgres/raygate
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
          engine:
            max_model_len: 65536
            max_num_seqs: 32
      deployments:
      - name: chat
        autoscaling_config:
          min_replicas: 1
          max_replicas: 3
          target_ongoing_requests: 24
