{{- if .Values.model }}
{{- $vllm := .Values.vllm }}
{{- range $stage := include "epd.stages" . | splitList " " }}
{{- $own := index $.Values $stage }}
{{- $hasKv := and $.Values.prefill.replicas (ne $stage "encode") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "epd.metadata" (list $ (print "-" $stage) $stage) | nindent 2 }}
spec:
  {{- /* Leaving it out under KEDA would cut a running fleet down to one pod. */}}
  {{- $running := lookup "apps/v1" "Deployment" $.Release.Namespace (print $.Release.Name "-" $stage) }}
  replicas: {{ if and $.Values.keda.prometheus $running }}{{ $running.spec.replicas }}{{ else }}{{ $own.replicas }}{{ end }}
  minReadySeconds: 10  # By then every proxy has probed the new worker, so an old one may go.
  progressDeadlineSeconds: {{ add $vllm.startSeconds 600 }}
  strategy:
    rollingUpdate: {{ pick $vllm "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels:
      {{- include "epd.labels" (list $ $stage) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "epd.labels" (list $ $stage) | nindent 8 }}
        epd-role: {{ $stage }}
        epd-release: {{ $.Release.Name | quote }}
      annotations:
        epd-proxy/port: {{ $own.port | quote }}  # So the port can change in a rolling update.
        {{- with $own.annotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ add $vllm.drainSeconds 30 }}
      automountServiceAccountToken: false
      {{- include "epd.podSecurity" $ | nindent 6 }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      {{- with $vllm.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $vllm.sharedMemory | quote }}}
        - name: home
          emptyDir: {}
        - name: keys
          secret:
            secretName: {{ include "epd.secret" $ }}
            items: [{key: read-key, path: read-key}]
        {{- if $.Values.encode.replicas }}
        {{- include "epd.storeVolume" $ | nindent 8 }}
        {{- end }}
        {{- range $vllm.volumes }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: vllm
          image: {{ $vllm.image | quote }}
          command: [vllm, serve]
          args:
            - {{ $.Values.model | quote }}
            - --host=$(POD_IP)
            - --port={{ $own.port }}
            - --enable-request-id-headers
            {{- with $vllm.servedName }}
            - {{ print "--served-model-name=" . | quote }}
            {{- end }}
            {{- if gt (int $own.gpus) 1 }}
            - --tensor-parallel-size={{ $own.gpus }}
            {{- end }}
            {{- if eq $stage "encode" }}
            - --mm-encoder-only
            - --disable-prefix-caching
            - --enforce-eager
            {{- end }}
            {{- if $.Values.encode.replicas }}
            {{- /* A decoder behind a prefill pool reads embeddings too, for a bypass or a preemption. */}}
            {{- $role := eq $stage "encode" | ternary "ec_producer" "ec_consumer" }}
            - --ec-transfer-config
            - {{ dict "ec_connector" "ECExampleConnector" "ec_role" $role "ec_connector_extra_config" (dict "shared_storage_path" "/mnt/embeddings") | toJson | quote }}
            {{- end }}
            {{- if $hasKv }}
            {{- $role := eq $stage "prefill" | ternary "kv_producer" "kv_consumer" }}
            - --kv-transfer-config
            - {{ mustMergeOverwrite (dict "kv_connector" "NixlConnector" "kv_role" $role) $vllm.kvTransfer | toJson | quote }}
            {{- end }}
            {{- range concat $vllm.args $own.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          envFrom: {{ toJson $vllm.envFrom }}
          env:
            {{- /* Other workers reach this one at the address that it names in its replies. */}}
            {{- range list "POD_IP" "VLLM_HOST_IP" "VLLM_NIXL_SIDE_CHANNEL_HOST" }}
            - name: {{ . }}
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "epd.secret" $ }}, key: worker-key}
            {{- range $name, $value := merge (deepCopy $vllm.env) (dict "HOME" "/home/vllm") }}
            - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $own.port }}}
          {{- $gpus := gt (int $own.gpus) 0 | ternary (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) dict }}
          resources: {{ mustMergeOverwrite $gpus $own.resources | toJson }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
            - {name: keys, mountPath: /etc/epd-proxy/keys, readOnly: true}
            {{- if $.Values.encode.replicas }}
            - {name: store, mountPath: /mnt/embeddings}
            {{- end }}
            {{- range $vllm.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: {{ div $vllm.startSeconds 2 }}
          # The proxy has quicker probes of its own, and these must not take a busy worker for dead.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The proxies drain a pod that is being deleted. This waits until none of them needs it.
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - >-
                    case $POD_IP in *:*) host="[$POD_IP]" ;; *) host=$POD_IP ;; esac;
                    printf 'X-API-Key: %s' "$(cat /etc/epd-proxy/keys/read-key)" |
                    curl -fsSG -H @- --noproxy '*' --retry 10 --retry-delay 1 --retry-all-errors
                    --retry-max-time {{ $vllm.drainSeconds }} -d wait={{ $vllm.drainSeconds }}
                    --data-urlencode "url=http://$host:{{ $own.port }}"
                    http://{{ $.Release.Name }}-admin:8000/drain
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ toJson $vllm.capabilities }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "epd.metadata" (list $ (print "-" $stage) $stage) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "epd.labels" (list $ $stage) | nindent 6 }}
{{- end }}
{{- end }}
