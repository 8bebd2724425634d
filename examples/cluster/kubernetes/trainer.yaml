apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: tandem
spec:
  # When one host fails, all start again and resume from the newest checkpoint.
  failurePolicy: {maxRestarts: 20}
  # The hosts must find each other by name, though all but one never become ready.
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  replicatedJobs:
    - name: trainer
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          # A 4x4 slice is four hosts of four chips.
          completions: 4
          parallelism: 4
          backoffLimit: 0
          template:
            metadata:
              labels: {app: tandem-trainer}
            spec:
              restartPolicy: Never
              # After SIGTERM the trainer finishes its step and saves.
              terminationGracePeriodSeconds: 600
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
              containers:
                - name: trainer
                  image: registry.example.com/tandem-trainer:0.1.0
                  args:
                    - train
                    - /config/config.toml
                    - --run-dir=/shared/run
                    - --weights.listen=0.0.0.0:7700
                    - --trainer.hosts.detect
                    - --trainer.hosts.advertise=$(POD_IP)
                  env:
                    - name: TANDEM_TOKEN
                      valueFrom: {secretKeyRef: {name: tandem, key: token}}
                    - name: POD_IP
                      valueFrom: {fieldRef: {fieldPath: status.podIP}}
                    - {name: HF_HOME, value: /shared/huggingface}
                  ports:
                    - containerPort: 7700
                  # Process N listens at 7700 + N, so this leads the Service to process 0, whichever pod that is.
                  readinessProbe:
                    grpc: {port: 7700}
                    timeoutSeconds: 5
                  resources:
                    limits: {google.com/tpu: 4}
                  volumeMounts:
                    - {name: config, mountPath: /config, readOnly: true}
                    - {name: shared, mountPath: /shared}
              volumes:
                - name: config
                  configMap: {name: tandem}
                - name: shared
                  persistentVolumeClaim: {claimName: tandem}
---
apiVersion: v1
kind: Service
metadata:
  name: tandem-trainer
spec:
  selector: {app: tandem-trainer}
  ports:
    - port: 7700
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tandem
spec:
  # Every host writes its share of each checkpoint.
  accessModes: [ReadWriteMany]
  storageClassName: standard-rwx
  resources:
    requests: {storage: 1Ti}
