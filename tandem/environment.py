"""The environment variables that a run sets for its libraries, which read them on import. Children inherit them."""

import os

NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",  # JAX turns this on for libtpu.
}
# transformers would tell a trainer-only host that it lacks torch. gRPC would log what Tandem reports itself.
QUIET = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "GRPC_VERBOSITY": "NONE"}
# By default gRPC stops and restarts its threads around each fork, so that the copy can use gRPC too. That can crash or
# hang while calls are running, and a plugin that forks, as ProcessPoolExecutor does, has no need of it.
NO_FORK_HANDLERS = {"GRPC_ENABLE_FORK_SUPPORT": "0"}


def set_library_variables() -> None:
    """Turn telemetry off, and set each of the other variables unless the user has."""
    for name, value in (QUIET | NO_FORK_HANDLERS).items():
        os.environ.setdefault(name, value)
    os.environ.update(NO_TELEMETRY)
