# The Redis in which Ray's head keeps the cluster's state, so that a new head takes over the running workers.
# Its password is in the secret `raygate-redis`. docs/operating/clusters.md creates that.
apiVersion: v1
kind: Service
metadata:
  name: raygate-redis
spec:
  selector: {app: raygate-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: raygate-redis
spec:
  serviceName: raygate-redis
  replicas: 1
  selector:
    matchLabels: {app: raygate-redis}
  template:
    metadata:
      labels: {app: raygate-redis}
    spec:
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999}  # the image's user
      containers:
        - name: redis
          image: redis:7.4
          command: [redis-server]
          # Each write is on the disk before Ray is told so. A head that found an older state would lose actors.
          args: [--port, "6379", --dir, /data, --appendonly, "yes", --appendfsync, always, --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: raygate-redis, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          volumeMounts:
            - {name: data, mountPath: /data}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
