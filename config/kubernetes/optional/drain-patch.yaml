# A worker's pod then stops only when no request needs it. Give the container's name and port, and:
#   kubectl patch deployment vllm-decode --patch-file drain-patch.yaml
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 330  # More than the wait below.
      containers:
        - name: vllm
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: epd-proxy-keys, key: ADMIN_KEY}
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - >-
                    curl -fsS -X POST -H "X-API-Key: $ADMIN_KEY"
                    "http://epd-proxy:8000/drain?url=http://$POD_IP:8003&wait=300"
