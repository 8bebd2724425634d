apiVersion: apps/v1
kind: Deployment
metadata:
  name: tandem-relay
spec:
  replicas: 1
  selector:
    matchLabels: {app: tandem-relay}
  template:
    metadata:
      labels: {app: tandem-relay}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: relay
          image: registry.example.com/tandem-trainer:0.1.0
          args: [relay, "tandem-trainer:7700", "--listen=0.0.0.0:7700"]
          env:
            - name: TANDEM_TOKEN
              valueFrom: {secretKeyRef: {name: tandem, key: token}}
          ports:
            - containerPort: 7700
          readinessProbe:
            grpc: {port: 7700}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7700}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # Three copies of the weights, and deltas of up to half of one.
            requests: {cpu: 8, memory: 64Gi}
            limits: {memory: 64Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tandem-relay
spec:
  selector: {app: tandem-relay}
  # With more replicas, the connections of one pull must still reach one relay.
  sessionAffinity: ClientIP
  ports:
    - port: 7700
