name: tandem-server

# It opens no port, and it has no copy of the TLS key.
resources:
  infra: aws
  accelerators: L40S:1
  # Up to two copies of the weights, beside vLLM's own needs.
  memory: 64+
  use_spot: true
  # SkyPilot always replaces a machine that was reclaimed. This covers a server that fails by itself.
  job_recovery:
    max_restarts_on_errors: 5

workdir: .

file_mounts:
  ~/tls/cert.pem: ~/.tandem-tls/cert.pem

envs:
  # The trainer's HOST:PORT.
  TRAINER: null
  TANDEM_TLS_NAME: tandem

secrets:
  TANDEM_TOKEN: null

setup: |
  set -e
  uv venv --allow-existing --python 3.11 --managed-python ~/tandem
  uv pip install --python ~/tandem --constraint constraints.txt ".[server]"

run: |
  export TANDEM_TLS_CA=~/tls/cert.pem
  source ~/tandem/bin/activate
  tandem serve --weights "$TRAINER"
  # A server exits with 0 on SIGTERM. SkyPilot would take that for a finished job, and not replace it.
  exit 1
