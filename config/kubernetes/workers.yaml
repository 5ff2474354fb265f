# Headless Services for your vLLM pods: each name resolves to every ready pod.
# Nothing maps ports here, so these must be the ports that the workers listen on.
apiVersion: v1
kind: Service
metadata:
  name: epd-encoders
spec:
  clusterIP: None
  selector: {epd-role: encode}
  ports:
    - {name: http, port: 8001}
---
apiVersion: v1
kind: Service
metadata:
  name: epd-decoders
spec:
  clusterIP: None
  selector: {epd-role: decode}
  ports:
    - {name: http, port: 8003}
