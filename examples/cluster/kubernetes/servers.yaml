apiVersion: apps/v1
kind: Deployment
metadata:
  name: tandem-server
spec:
  replicas: 16
  # An update must not wait for a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  selector:
    matchLabels: {app: tandem-server}
  template:
    metadata:
      labels: {app: tandem-server}
    spec:
      securityContext: {runAsNonRoot: true}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: registry.example.com/tandem-server:0.1.0
          args:
            - serve
            - --weights=tandem-relay:7700
            # Only the probes use this port. A server that has it takes work only with --trainer.
            - --http=0.0.0.0:8000
            - --trainer=tandem-relay:7700
          env:
            - name: TANDEM_TOKEN
              valueFrom: {secretKeyRef: {name: tandem, key: token}}
          ports:
            - containerPort: 8000
          # It answers only once the trainer has sent the model and vLLM has started.
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          # Fails once the engine is silent. Three minutes leave room for a step that compiles a kernel.
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 18
          resources:
            # Up to two copies of the weights, beside vLLM's own needs.
            requests: {cpu: 8, memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /home/tandem/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # So that a restarted container does not download the model again.
        - name: cache
          emptyDir: {}
        # vLLM's processes talk through shared memory, of which a container has 64 MiB by default.
        - name: shm
          emptyDir: {medium: Memory}
