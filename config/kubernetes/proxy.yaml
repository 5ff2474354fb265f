# See docs/deploying.md for the image and the Secret that this needs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: epd-proxy
data:
  proxy.yaml: |
    listen:
      port: 8000
    auth:
      api_keys: ["${CLIENT_KEY}"]
      admin_key: ${ADMIN_KEY}
    state:
      url: redis://:${STATE_KEY}@epd-state:6379
    limits:
      max_held_bytes: 536870912
    timeouts:
      drain: 120
    fleets:
      main:
        api_key: ${WORKER_KEY}
        resume_streams: true
        encode:
          bypass: auto
          workers: [dns+http://epd-encoders:8001]
        decode:
          workers: [dns+http://epd-decoders:8003]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: epd-proxy
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: epd-proxy}
  template:
    metadata:
      labels: {app: epd-proxy}
    spec:
      # More than preStop's sleep plus timeouts.drain.
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: epd-proxy}
      containers:
        - name: proxy
          image: epd-proxy:0.1.0  # replace with where you pushed it
          args: [serve, --config, /etc/epd-proxy/proxy.yaml]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: epd-proxy-keys}
          volumeMounts:
            # The whole folder: a subPath mount never sees a changed ConfigMap.
            - {name: config, mountPath: /etc/epd-proxy, readOnly: true}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 1
            failureThreshold: 60
          # Not /health: restarting the proxy does not bring workers back.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # SIGTERM closes the port, so first let the Service stop sending to it.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: config
          configMap: {name: epd-proxy}
---
apiVersion: v1
kind: Service
metadata:
  name: epd-proxy
spec:
  selector: {app: epd-proxy}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: epd-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: epd-proxy}
