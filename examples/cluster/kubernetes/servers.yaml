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
            - Qwen/Qwen3-8B
            - --max-model-len=4096
            - --weights=tandem-relay:7700
            # The servers can reach the trainer, so they need not register through the relay.
            - --trainer=tandem-trainer:7700
            - --listen=0.0.0.0:7701
            - --advertise=$(POD_IP):7701
          env:
            - name: TANDEM_TOKEN
              valueFrom: {secretKeyRef: {name: tandem, key: token}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - containerPort: 7701
          # The port opens only once the model is downloaded and vLLM has started.
          startupProbe:
            grpc: {port: 7701}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          # Fails while it cannot answer from the trainer's weights. A restart would not help with that.
          readinessProbe:
            grpc: {port: 7701, service: rollout.v1.RolloutService}
            timeoutSeconds: 5
          # Fails once the engine is silent. Three minutes leave room for a step that compiles a kernel.
          livenessProbe:
            grpc: {port: 7701}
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
