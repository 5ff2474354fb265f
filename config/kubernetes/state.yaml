# What the replicas share. It stores nothing on disk, since they fill it again after a restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: epd-state
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the replicas between them.
  selector:
    matchLabels: {app: epd-state}
  template:
    metadata:
      labels: {app: epd-state}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          command: [valkey-server, --save, "", --requirepass, $(STATE_KEY)]
          env:
            - name: STATE_KEY
              valueFrom:
                secretKeyRef: {name: epd-proxy-keys, key: STATE_KEY}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: epd-state
spec:
  selector: {app: epd-state}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
