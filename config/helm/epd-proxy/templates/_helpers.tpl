{{/* Takes (list $ COMPONENT). */}}
{{- define "epd.labels" -}}
app.kubernetes.io/name: epd-proxy
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ NAME'S_SUFFIX COMPONENT). */}}
{{- define "epd.metadata" -}}
name: {{ print (first .).Release.Name (index . 1) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "epd.labels" (list (first .) (last .)) | nindent 2 }}
{{- end }}

{{- define "epd.secret" -}}
{{ .Values.existingSecret | default (print .Release.Name "-keys") | quote }}
{{- end }}

{{/* The stages that the proxy has pools for, separated by spaces. */}}
{{- define "epd.stages" -}}
{{- if or (not .Values.model) .Values.encode.replicas }}encode {{ end }}
{{- if or (not .Values.model) .Values.prefill.replicas }}prefill {{ end -}}
decode
{{- end }}

{{- define "epd.hasStore" -}}
{{ if or .Values.store.existingClaim (and .Values.model .Values.encode.replicas) }}true{{ end }}
{{- end }}

{{- define "epd.storeGi" -}}
{{- if and .Values.store.existingClaim (not .Values.store.sizeGi) }}
{{- fail "store.sizeGi: give the size of store.existingClaim, so that the proxies keep within it" }}
{{- end }}
{{- .Values.store.sizeGi | default 500 | int64 }}
{{- end }}

{{- define "epd.hasValkey" -}}
{{ if not (or .Values.state.existingSecret .Values.config.state) }}true{{ end }}
{{- end }}

{{- define "epd.storeVolume" -}}
- name: store
  persistentVolumeClaim:
    claimName: {{ .Values.store.existingClaim | default (print .Release.Name "-store") | quote }}
{{- end }}

{{/* vLLM's image has this user, and lets no other open an embedding, so the proxy is it too. */}}
{{- define "epd.podSecurity" -}}
enableServiceLinks: false  # A Service named vllm would otherwise set VLLM_PORT.
securityContext:
  runAsNonRoot: true
  runAsUser: 2000
  fsGroup: 2000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "epd.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* What the proxy's pods and the pod of `helm test` have in common. It ends within the container. */}}
{{- define "epd.proxyPod" -}}
{{ include "epd.podSecurity" . }}
serviceAccountName: {{ .Release.Name | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
volumes:
  - name: files
    projected:
      sources:
        - configMap: {name: {{ .Release.Name | quote }}}
        {{- with .Values.state.existingSecret }}
        - secret:
            name: {{ quote . }}
            items: [{key: url, path: state-url}]
        {{- end }}
  - name: keys
    secret: {secretName: {{ include "epd.secret" . }}}
  {{- if include "epd.hasStore" . }}
  {{- include "epd.storeVolume" . | nindent 2 }}
  {{- end }}
containers:
  - name: proxy
    image: {{ .Values.image | quote }}
    env:
      - {name: HOME, value: /}
    securityContext:
      readOnlyRootFilesystem: true
      {{- include "epd.containerSecurity" . | nindent 6 }}
    volumeMounts:
      # These are whole folders, since a subPath mount never sees a change.
      - {name: files, mountPath: /etc/epd-proxy/files, readOnly: true}
      - {name: keys, mountPath: /etc/epd-proxy/keys, readOnly: true}
      {{- if include "epd.hasStore" . }}
      - {name: store, mountPath: /mnt/embeddings}
      {{- end }}
{{- end }}
