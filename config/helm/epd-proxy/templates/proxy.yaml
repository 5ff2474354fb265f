{{- $config := include "epd.config" . | fromYaml }}
{{- if dig "tls" "cert_file" "" $config }}
{{- fail "config.tls.cert_file: the chart's probes and hooks use HTTP, so end TLS at the gateway" }}
{{- end }}
{{- if and (not .Values.model) (or .Values.encode.replicas .Values.prefill.replicas) }}
{{- fail "model: is required to start workers" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "epd.metadata" (list . "" "proxy") | nindent 2 }}
data:
  proxy.yaml: |
    {{- include "epd.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "epd.metadata" (list . "" "proxy") | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.vllm.startSeconds 600 }}  # They wait for the workers.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "epd.labels" (list . "proxy") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "epd.labels" (list . "proxy") | nindent 8 }}
      annotations:
        # Any other change to the configuration is reloaded.
        checksum/fixed-at-start: {{ list (pick $config "listen" "processes" "state") .Values.state.existingSecret | toJson | sha256sum | quote }}
    spec:
      terminationGracePeriodSeconds: {{ addf $config.timeouts.drain 20 | ceil | int }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "epd.labels" (list . "proxy") | nindent 14 }}
      {{- include "epd.proxyPod" . | nindent 6 }}
          args: [serve, --config, /etc/epd-proxy/files/proxy.yaml]
          ports:
            - {name: http, containerPort: {{ $config.listen.port }}}
          resources: {{ toJson .Values.resources }}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 1
            failureThreshold: 90
          # This is not /health, since restarting the proxy brings no workers back.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          lifecycle:
            # SIGTERM closes the port, so the Service must first stop sending to it.
            preStop:
              exec:
                command: [sleep, "10"]
{{- range $suffix := list "" "-admin" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "epd.metadata" (list $ $suffix (trimPrefix "-" $suffix | default "proxy")) | nindent 2 }}
spec:
  {{- if $suffix }}
  # The status page, the metrics and drains are needed most while the fleet cannot serve.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "epd.labels" (list $ "proxy") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "epd.metadata" (list . "" "proxy") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "epd.labels" (list . "proxy") | nindent 6 }}
