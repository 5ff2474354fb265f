{{- if not .Values.existingSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-keys")).data | default dict }}
{{- $made := dict }}
{{- range list "client-key" "admin-key" "read-key" "worker-key" "state-key" }}
{{- $_ := set $made . (randAlphaNum 40 | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "epd.metadata" (list . "-keys" "proxy") | nindent 2 }}
data:
  {{- merge (deepCopy $before) $made | toYaml | nindent 2 }}
{{- end }}
