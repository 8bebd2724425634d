import os
import signal
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

from bridge.process_memory import collect_garbage_rarely
from tandem.environment import NO_TELEMETRY

collect_garbage_rarely()
# Before anything imports JAX, transformers or vLLM.
os.environ.update(NO_TELEMETRY, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", GRPC_ENABLE_FORK_SUPPORT="0")
# The models are so small that compiling takes longer than running. `test_install.py` has XLA's own defaults.
os.environ.update(JAX_DISABLE_MOST_OPTIMIZATIONS="1", JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):  # Later ones abort on this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Workers, commands and later runs all share it. A program is found only by its whole text, so none can be stale.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tandem", "tests").expanduser()
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / f"jax-{version('jaxlib')}")
os.environ["OMP_NUM_THREADS"] = "1"  # The other worker has the other core.
for name in [name for name in os.environ if name.startswith("TANDEM_")]:
    del os.environ[name]
# A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    # Task files are cached by `datasets`, which reads this when it is imported.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["HF_DATASETS_CACHE"] = cache.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker has the shared vLLM servers. Any other file stays together, for its fixtures' sake.

    The long ones start first, so that both workers end together. Everything in `e2e` is slow.
    """
    shared = {item.path for item in items if "servers" in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("servers" if item.path in shared else str(item.path)))
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.slow)
    items.sort(
        key=lambda item: (item.path not in shared, item.nodeid.split("/")[1] not in ("e2e", "tandem", "trainer_jax"))
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a small random model, by its name in `tests.support.models.VARIANTS`. Do not write to it."""
    from tests.support.models import write_model

    root = tmp_path_factory.mktemp("models")

    def folder(variant="llama"):
        return root / variant if (root / variant).exists() else write_model(root / variant, variant)

    return folder


@pytest.fixture(scope="session")
def with_multi_token(tmp_path_factory):
    """Gives the folder of a small model, by its name in `tests.support.multi_token.MODELS`. Do not write to it."""
    from tests.support.multi_token import write_model

    root = tmp_path_factory.mktemp("multi-token")

    def folder(name):
        return root / name / "model" if (root / name).exists() else write_model(root / name, name)

    return folder
