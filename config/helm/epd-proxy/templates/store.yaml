{{- if and (include "epd.hasStore" .) (not .Values.store.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "epd.metadata" (list . "-store" "store") | nindent 2 }}
spec:
  accessModes: [ReadWriteMany]
  {{- /* A cluster's default class seldom allows that, and the pods would then wait for ever. */}}
  storageClassName: {{ required "store.storageClass: encoders need a class that allows ReadWriteMany, or store.existingClaim" .Values.store.storageClass | quote }}
  resources:
    requests: {storage: {{ include "epd.storeGi" . }}Gi}
{{- end }}
