apiVersion: v1
kind: Pod
metadata:
  {{- include "epd.metadata" (list . "-check" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  {{- include "epd.proxyPod" . | nindent 2 }}
      args: [check, --live, --config, /etc/epd-proxy/files/proxy.yaml]
