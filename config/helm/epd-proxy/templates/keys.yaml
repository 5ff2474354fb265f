{{- if not (or .Values.existingSecret (lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-keys"))) }}
# As a hook it is no part of the release, so no upgrade, rollback or uninstall touches the keys.
apiVersion: v1
kind: Secret
metadata:
  {{- include "epd.metadata" (list . "-keys" "proxy") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
data:
  {{- range list "client-key" "admin-key" "read-key" "worker-key" "state-key" }}
  {{ . }}: {{ randAlphaNum 40 | b64enc }}
  {{- end }}
{{- end }}
