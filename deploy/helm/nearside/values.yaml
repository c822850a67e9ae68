# For the control plane and the sidecars. Build it from deploy/Dockerfile.
image:
  repository: nearside
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  # Also added to injected pods, so each namespace needs them.
  pullSecrets: []

# What every sidecar's config starts from: `caller`, `telemetry`, `cluster`, `tls.mode` and so on.
config: {}

# A Valkey for the mesh, as its `cluster`. It keeps nothing that must outlast a restart.
redis:
  enabled: false
  image: valkey/valkey:9.1-alpine
  # Default: a random one, kept across upgrades. Set it if you only render the chart.
  password: ""
  maxMemory: 200mb
  resources:
    requests: { cpu: 100m, memory: 64Mi }
    limits: { memory: 384Mi }

# Defaults for those of namespaces and pods, such as `nearside.io/capture: proxy`.
sidecarAnnotations: {}

trustDomain: cluster.local
clusterDomain: cluster.local

keys:
  # Renewed after a third, so mutual TLS outlasts the control plane by at least two thirds of this.
  certificateLifetime: 72h
  rotateCaEvery: 90d
  rotateContextKeyEvery: 7d
  # How long a new root or key is distributed before it is used.
  overlap: 10m
  # Your own kubernetes.io/tls Secrets: a CA to issue from, and a certificate for the webhook.
  caSecret: ""
  webhookSecret: ""
  # So that sidecars that are still running trust the next install.
  keepOnUninstall: true

webhook:
  # Of the control plane's pods. A private GKE cluster's API server reaches only 443 and this one.
  # On EKS Fargate it is the kubelet's, so choose another.
  port: 10250

# Whether HTTPRoutes and GRPCRoutes with a Service as parent apply. Their definitions may come later.
gatewayApi: true

# Before an upgrade, a Job checks the new values against the cluster's policies.
preflight: true

replicas: 2
resources:
  requests: { cpu: 50m, memory: 64Mi }
  limits: { cpu: "1", memory: 512Mi }
autoscaling:
  enabled: false
  maxReplicas: 5
  targetCPUUtilization: 200
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
nodeSelector: {}
# Default: replicas prefer different nodes.
affinity: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}

crd:
  # Deleting the definitions deletes every policy.
  keepOnUninstall: true

monitoring:
  # A PrometheusRule where the Prometheus Operator is installed, and otherwise a ConfigMap.
  rules: true
  podMonitor: false
  labels: {}
