{{- define "epd.workerSelector" -}}
matchExpressions:
  - {key: epd-role, operator: In, values: [encode, prefill, decode]}
  {{- if . }}
  - {key: epd-release, operator: In, values: [{{ quote . }}]}
  {{- else }}
  - {key: epd-release, operator: DoesNotExist}
  {{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $releases := list .Release.Name }}
{{- if not .Values.model }}{{ $releases = append $releases "" }}{{ end }}
{{- range $release := $releases }}
---
# A worker believes the metadata that it is sent, and one wrong grid kills its engine.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "epd.metadata" (list $ (empty $release | ternary "-labelled" "-workers") "proxy") | nindent 2 }}
spec:
  podSelector:
    {{- include "epd.workerSelector" $release | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range list "proxy" "test" }}
        - podSelector:
            matchLabels:
              {{- include "epd.labels" (list $ .) | nindent 14 }}
        {{- end }}
        {{- range $releases }}
        - podSelector:
            {{- include "epd.workerSelector" . | nindent 12 }}
        {{- end }}
        {{- range $.Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- if include "epd.hasValkey" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "epd.metadata" (list . "-state" "state") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "epd.labels" (list . "state") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "epd.labels" (list . "proxy") | nindent 14 }}
{{- end }}
{{- end }}
