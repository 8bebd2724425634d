name: tandem-trainer

resources:
  infra: gcp
  # Eight chips on one host.
  accelerators: tpu-v6e-8
  accelerator_args:
    runtime_version: v2-alpha-tpuv6e
  ports: 7700

workdir: .

file_mounts:
  ~/tls/cert.pem: ~/.tandem-tls/cert.pem
  ~/tls/key.pem: ~/.tandem-tls/key.pem

envs:
  # A gs:// URL. The host's own disk has no room for checkpoints.
  CHECKPOINTS: null
  TANDEM_TLS_NAME: tandem

secrets:
  TANDEM_TOKEN: null

setup: |
  set -e
  uv venv --allow-existing --python 3.11 ~/tandem
  uv pip install --python ~/tandem --constraint constraints.txt ".[tpu]"

run: |
  export TANDEM_TLS_CERT=~/tls/cert.pem TANDEM_TLS_KEY=~/tls/key.pem
  source ~/tandem/bin/activate
  exec tandem train examples/cluster/config.toml --weights.listen 0.0.0.0:7700 --trainer.checkpoint-dir "$CHECKPOINTS"
