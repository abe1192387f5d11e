# Required: s3://bucket[/prefix], r2://bucket[/prefix] (with endpointUrl) or a directory.
origin: ""
endpointUrl: ""
# Where a directory origin comes from, as a pod's volume source. Empty: that path on the node.
originVolume: {}

# No image is published. Build the Dockerfile and push it to a registry of yours.
image:
  repository: modelcache
  tag: ""  # empty: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets

credentials:
  # A Secret whose keys become the worker's variables: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY.
  secretName: ""
  # Or the worker's service account, for IRSA and the like.
  serviceAccount:
    create: true
    name: ""
    annotations: {}

# Paths on the node. The pods see them under the same names.
mountpoint: /mnt/model_cache
runDir: /run/modelcache
cache:
  # A directory of its own, on the fastest local disk. It is handed to worker.uid.
  hostPath: /var/lib/modelcache
  # The kubelet evicts pods when its own disk fills, and by default this is that disk.
  # On a separate disk, raise it to 75% or more.
  size: 50%
  eviction: lru

# A volume that all nodes share, read before the origin and filled from it. Set one at most.
# There is no hostPath: in a pod it looks like a mount point even when nothing is attached.
sharedVolume:
  claimName: ""
  nfs: {}  # server, path

# Refs that every node keeps whole.
pins: []
# Seconds that a read may wait without progress before it fails.
readTimeout: 120

# The node label that holds the GPU count. NVIDIA's is nvidia.com/gpu.count.
gpuCountLabel: karpenter.k8s.aws/instance-gpu-count
# The worker's memory by GPU count; one DaemonSet each. `other` takes every remaining node.
tiers:
  "8": 4Gi
  "4": 2Gi
  "2": 1Gi
  "1": 512Mi
  other: 256Mi

# These apply to the keeper and the workers alike.
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector: {}
nodeExpressions:
  - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
# Lets the worker see that a waiting reader was killed. Without it, such a reader can take up to
# readTimeout to die.
hostPID: true

worker:
  # With hostPID, pick an id that no other pod uses.
  uid: 60411
  supplementalGroups: []  # for write access to the shared volume
  cpu:
    request: 100m
    limit: ""  # hashing and TLS burst during a cold load, and a limit slows that load
  maxUnavailable: 25%
  port: 9464
  env: []  # further settings, as MODELCACHE_* variables
  podAnnotations: {}
  podLabels: {}
  probes:
    startup: {periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
    liveness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
    readiness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}

keeper:
  memory: 32Mi
  # How long a stopped keeper waits for its worker to leave, so that it can unmount.
  lingerSeconds: 60

startupTaint:
  enabled: true
  key: modelcache/not-ready
  memory: 64Mi

# A read-only claim on the mount, made in each of these namespaces, which must exist.
claims:
  name: modelcache
  namespaces: []

webhook:
  enabled: false
  cluster: ""  # named in each logged decision
  # False: only ever add the claim. For clusters that forbid hostPath by other means than a
  # namespace's pod-security label.
  hostPath: true
  # Annotations and labels taken off a pod whose model this cache serves.
  checkpointMarkers:
    - nvsnap.io/checkpoint-on-warm
    - nvsnap.io/restore-from
    - nvsnap.io/capture
  replicas: 2
  port: 8443
  timeoutSeconds: 3
  memory: 128Mi
  nodeSelector: {}
  tolerations: []
  # Empty: the chart makes a certificate and keeps it across upgrades.
  tls:
    secretName: ""
    caBundle: ""  # PEM
  annotations: {}  # on the webhook's configuration, such as cert-manager.io/inject-ca-from

# Both need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
