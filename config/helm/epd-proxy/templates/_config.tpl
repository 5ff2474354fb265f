{{- define "epd.fleet" -}}
api_key: ${file:/etc/epd-proxy/keys/worker-key}
resume_streams: true
{{- if include "epd.hasStore" . }}
store:
  path: /mnt/embeddings
  max_bytes: {{ div (mul (include "epd.storeGi" .) 1073741824 4) 5 | quote }}
{{- end }}
{{- range $stage := include "epd.stages" . | splitList " " }}
{{- $port := (index $.Values $stage).port }}
{{ $stage }}:
  {{- if ne $stage "decode" }}
  bypass: auto
  {{- end }}
  workers:
    - pods: {selector: "epd-role={{ $stage }},epd-release={{ $.Release.Name }}", port: {{ $port }}}
    {{- if not $.Values.model }}
    - pods: {selector: "epd-role={{ $stage }},!epd-release", port: {{ $port }}}
    {{- end }}
{{- end }}
{{- end }}

{{- define "epd.defaults" -}}
listen: {port: 8000}
auth:
  api_keys: ["${file:/etc/epd-proxy/keys/client-key}"]
  admin_key: ${file:/etc/epd-proxy/keys/admin-key}
  read_key: ${file:/etc/epd-proxy/keys/read-key}
{{- if include "epd.hasValkey" . }}
state: {url: "redis://:${file:/etc/epd-proxy/keys/state-key}@{{ .Release.Name }}-state:6379"}
{{- else if .Values.state.existingSecret }}
state: {url: "${file:/etc/epd-proxy/files/state-url}"}
{{- end }}
limits: {max_held_bytes: "536870912"}
timeouts: {drain: 120}
{{- end }}

{{/* The fleet has the release's name, which keeps two releases' metrics apart. */}}
{{- define "epd.config" -}}
{{- $fleet := mustMergeOverwrite (include "epd.fleet" . | fromYaml) (deepCopy .Values.fleet) }}
{{- $config := set (include "epd.defaults" . | fromYaml) "fleets" (dict .Release.Name $fleet) }}
{{- mustMergeOverwrite $config (deepCopy .Values.config) | toYaml }}
{{- end }}
