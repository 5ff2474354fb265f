# For KEDA. Give the names of your workers' Deployments, and the address of your Prometheus.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm-encode
spec:
  scaleTargetRef: {name: vllm-encode}
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metricType: AverageValue  # With a threshold of 1, the number of pods is the query's value.
      metadata:
        serverAddress: http://prometheus:9090
        query: max(epd_pool_workers_wanted{fleet="main", stage="encode"})
        threshold: "1"
        ignoreNullValues: "false"  # Without the metric, the pool keeps its size.
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm-decode
spec:
  scaleTargetRef: {name: vllm-decode}
  minReplicaCount: 1
  maxReplicaCount: 16
  triggers:
    - type: prometheus
      metricType: AverageValue  # With a threshold of 1, the number of pods is the query's value.
      metadata:
        serverAddress: http://prometheus:9090
        query: max(epd_pool_workers_wanted{fleet="main", stage="decode"})
        threshold: "1"
        ignoreNullValues: "false"  # Without the metric, the pool keeps its size.
