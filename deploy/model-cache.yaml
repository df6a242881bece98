# The model cache of rayservice.yaml's pods. It outlasts them, and a new version of the service.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raygate-models
spec:
  # Pods on several nodes share it, so it needs a class such as EFS, Filestore, Azure Files, NFS or CephFS.
  accessModes: [ReadWriteMany]
  # storageClassName: efs  # unless the default class is one
  resources:
    requests: {storage: 500Gi}
