{{- if include "epd.hasValkey" . }}
# It stores nothing on disk, since the proxies fill it again after a restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "epd.metadata" (list . "-state" "state") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the proxies between them.
  selector:
    matchLabels:
      {{- include "epd.labels" (list . "state") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "epd.labels" (list . "state") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "epd.podSecurity" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: valkey
          image: {{ .Values.state.image | quote }}
          command: [valkey-server, --save, "", --requirepass, $(STATE_KEY)]
          env:
            - name: STATE_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "epd.secret" . }}, key: state-key}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "epd.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "epd.metadata" (list . "-state" "state") | nindent 2 }}
spec:
  selector:
    {{- include "epd.labels" (list . "state") | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- end }}
