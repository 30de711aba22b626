"""The command's first nodes are forks. They must be no different from nodes in a new interpreter."""

import json
import sys

import harness
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ci,
    pytest.mark.skipif(sys.platform != "linux", reason="Linux only"),
]

ENV = """
import json, os, sys, gymnasium, jax, psutil, threadpoolctl

{first}
IMPORTED_IN = os.getpid()

def make():
    facts = {{
        "is_fork": "train" in psutil.Process().cmdline(),
        "imported_here": IMPORTED_IN == os.getpid(),
        "own_session": os.getsid(0) == os.getpid(),
        "blas_threads": max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()),
        "precision": jax.config.jax_default_matmul_precision,
        "variable": os.environ.get("OWN"),
    }}
    print("FACTS", json.dumps(facts))
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("os.environ['OWN'] = 'set'", {"is_fork": True, "variable": "set", "precision": None}),
        # The pool's process inherits the launcher's socket to the fork server.
        (
            "import multiprocessing; POOL = multiprocessing.get_context('fork').Pool(1)",
            {"is_fork": True, "variable": None, "precision": None},
        ),
        # JAX has read its variables before the fork, so only a new interpreter can honour this one.
        (
            "os.environ['JAX_DEFAULT_MATMUL_PRECISION'] = 'highest'",
            {"is_fork": False, "variable": None, "precision": "highest"},
        ),
    ],
)
def test_an_actor_imports_the_users_code_itself_and_has_its_own_settings(first, expected, tmp_path):
    (tmp_path / "own.py").write_text(ENV.format(first=first))
    words = [
        "train",
        harness.TICKER,
        "own.py:make",
        "--steps",
        400,
        "--launcher",
        "processes",
        "--out",
        "run",
    ]
    done = harness.python("-m", "repertory", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    facts = json.loads((tmp_path / "run/logs/actor-0.log").read_text().split("FACTS")[1].splitlines()[0])
    assert facts == {"imported_here": True, "own_session": True, "blas_threads": 1, **expected}
