{{- if .Values.keda.prometheus }}
{{- if not .Values.model }}{{ fail "keda.prometheus: KEDA scales the chart's own workers, so it needs model" }}{{ end }}
{{- range $stage := include "epd.stages" . | splitList " " }}
{{- $own := index $.Values $stage }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "epd.metadata" (list $ (print "-" $stage) $stage) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ print $.Release.Name "-" $stage | quote }}}
  minReplicaCount: {{ max $own.replicas 1 }}
  maxReplicaCount: {{ max $own.replicas $own.maxReplicas }}
  triggers:
    - type: prometheus
      metricType: AverageValue  # With a threshold of 1, the number of pods is the query's value.
      metadata:
        serverAddress: {{ $.Values.keda.prometheus | quote }}
        query: max(epd_pool_workers_wanted{namespace="{{ $.Release.Namespace }}", fleet="{{ $.Release.Name }}", stage="{{ $stage }}"})
        threshold: "1"
        ignoreNullValues: "false"  # Without the metric, the pool keeps its size.
{{- end }}
{{- end }}
