{{- with .Values.route.parentRefs }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "epd.metadata" (list $ "" "proxy") | nindent 2 }}
spec:
  parentRefs: {{ toJson . }}
  {{- with $.Values.route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $.Release.Name | quote }}, port: 8000}
      # A gateway's usual 15 s would cut streams off, and the proxy has time-outs of its own.
      timeouts: {request: 0s, backendRequest: 0s}
{{- end }}
