import gc
import importlib.util
import os
from pathlib import Path

import hypothesis
import pytest

from repertory.runtime import process_setup

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")

# Tests share compiled functions and secrets with each other, and with nothing outside this checkout.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache")
os.environ["XDG_CONFIG_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache/config")
os.environ.update(process_setup.compile_cache_environment())
# Compiling is most of a test's time, and two tests run at once.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1 --xla_cpu_multi_thread_eigen=false"
# As in a node's process. Tracing makes many long-lived objects, and most tests train in this one.
gc.set_threshold(20_000)
process_setup.keep_freed_memory()
# A run's defaults follow its cores, and the tests should make the same runs on every machine.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

HAS_REVERB = all(importlib.util.find_spec(name) for name in ("reverb", "launchpad"))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    if os.environ.get("REPERTORY_REQUIRE_REVERB") and not HAS_REVERB:
        raise pytest.UsageError("Reverb and Launchpad should be installed here, and are not.")
    for item in items:
        if item.get_closest_marker("timing"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("ray") and not os.environ.get("REPERTORY_ISOLATED"):
            item.add_marker(
                pytest.mark.skip(reason="Ray's tests run under scripts/isolated, as in `make test`")
            )
        if item.get_closest_marker("reverb") and not HAS_REVERB:
            item.add_marker(pytest.mark.skip(reason="Reverb and Launchpad need Python 3.10 on Linux x86-64"))


@pytest.fixture
def accelerator_form(monkeypatch):
    """Gives this CPU the programs and the defaults of an accelerator, in child processes too."""
    monkeypatch.setenv("REPERTORY_FORM", "accelerator")


@pytest.fixture(params=["cpu", "accelerator"])
def either_form(request, monkeypatch):
    monkeypatch.setenv("REPERTORY_FORM", request.param)


@pytest.fixture(params=["memory", "socket", pytest.param("reverb", marks=pytest.mark.reverb)])
def service(request, tmp_path):
    """Starts a replay service for a Table, and gives a function that connects one more client to it."""
    from harness import Services

    services = Services(request.param, tmp_path)
    yield services.start
    services.close()
