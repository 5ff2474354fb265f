# No image is published. Build the Dockerfile, push it, and name it here.
image: epd-proxy:0.1.0
imagePullSecrets: []
replicas: 3
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 3Gi}
nodeSelector: {}
tolerations: []

# These are merged over the proxy's configuration, and over its one fleet (docs/configuration.md).
config: {}
fleet: {}

# A Secret of your own, with client-key, admin-key, read-key, worker-key and state-key. The last
# goes into a URL, so use letters and digits. Without it the chart makes one, which outlives the
# release. All of it is mounted at /etc/epd-proxy/keys.
existingSecret: ""

# The model's id or path. With none, no workers are started, and the proxy takes the pods that you
# have labelled `epd-role: encode`, `prefill` or `decode`. Of each stage, only `port` then counts.
model: ""

# For all the workers.
vllm:
  image: vllm/vllm-openai:v0.36.0
  servedName: ""  # The name that clients use. With one, `model` can change under them.
  args: []
  env: {}
  envFrom: []  # As in [{secretRef: {name: hf-token}}].
  volumes: []  # For example, the model's files. Otherwise each pod downloads them.
  volumeMounts: []
  kvTransfer: {}  # This is merged over --kv-transfer-config.
  podSpec: {}  # Further keys of the pod's spec, such as affinity or runtimeClassName.
  capabilities: []  # RDMA needs IPC_LOCK.
  sharedMemory: 8Gi
  startSeconds: 1800
  drainSeconds: 300
  # An update then needs a spare GPU for each stage. With none, swap the two numbers.
  maxSurge: 1
  maxUnavailable: 0

# `gpus` is for each pod, and sets the tensor-parallel size. `maxReplicas` is for KEDA.
encode:
  replicas: 0
  maxReplicas: 8
  gpus: 1
  port: 8001
  args: []
  annotations: {}
  resources: {}
  nodeSelector: {}
  tolerations: []
prefill:
  replicas: 0
  maxReplicas: 8
  gpus: 1
  port: 8002
  args: []
  annotations: {}
  resources: {}
  nodeSelector: {}
  tolerations: []
decode:
  replicas: 1
  maxReplicas: 8
  gpus: 1
  port: 8003
  args: []
  annotations: {}
  resources: {}
  nodeSelector: {}
  tolerations: []

# The volume for embeddings, if there are encoders. The proxies keep it under four fifths full.
store:
  storageClass: ""  # It must allow ReadWriteMany.
  existingClaim: ""
  sizeGi: 0  # 0 means 500. An existing claim needs its real size.

# What the proxies share. An outside Valkey or Redis replaces the chart's own: name a Secret that
# has its URL under `url`. If it has no password, config.state.url will do.
state:
  image: valkey/valkey:8
  existingSecret: ""

networkPolicy:
  enabled: true
  from: []  # Further peers that may reach the workers, such as your Prometheus.

# For the Prometheus Operator, and for Grafana's sidecar.
monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  labels: {}

# For the Gateway API. It is made if it has a parent.
route:
  parentRefs: []
  hostnames: []

# With the address of your Prometheus, KEDA scales each stage to the workers that it needs.
keda:
  prometheus: ""
