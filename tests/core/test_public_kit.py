"""Whatever a built-in agent uses is public, documented and typed, and costs nothing until it is used."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import os
import subprocess
import sys
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import repertory
from repertory import core
from repertory.agents import bc
from repertory.core import Context, Network, Objective, Report, Trainer

CORE = Path(core.__file__).parent
KIT = sorted(file.stem for file in CORE.glob("[a-z]*.py"))
AGENT_FILES = sorted(CORE.with_name("agents").glob("[a-z]*.py"))


def core_names_used(source):
    """The `(module, name)` pairs that the source imports from core, or reaches through an imported module."""
    nodes, modules, used = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("repertory.core"):
            for alias in node.names:
                used.add((node.module, alias.name))
                if node.module == "repertory.core" and alias.name in KIT:
                    modules[alias.asname or alias.name] = f"repertory.core.{alias.name}"
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            used.add((modules[node.value.id], node.attr))
    return used


def private_names_used(source):
    def is_public(module, name):
        in_kit = module == "repertory.core" or module.removeprefix("repertory.core.") in KIT
        return in_kit and name in importlib.import_module(module).__all__

    return sorted(
        f"{module}.{name}" for module, name in core_names_used(source) if not is_public(module, name)
    )


def has_docstring(module, name):
    """Reads the source, as the API reference does. At run time, a dataclass makes up a `__doc__`."""
    value = getattr(module, name)
    if inspect.ismodule(value):
        return bool(value.__doc__)
    if inspect.isfunction(value):
        module, name = inspect.getmodule(value), value.__name__
    for node, following in itertools.pairwise([*ast.parse(inspect.getsource(module)).body, None]):
        if getattr(node, "name", None) == name:
            return bool(ast.get_docstring(node))
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name:
            return isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
    return inspect.isclass(value) and has_docstring(inspect.getmodule(value), name)


@pytest.mark.parametrize("file", AGENT_FILES, ids=lambda file: file.stem)
def test_a_built_in_agent_uses_only_public_names(file):
    assert core_names_used(file.read_text())
    assert private_names_used(file.read_text()) == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from repertory.core.returns import _anything", "repertory.core.returns._anything"),
        ("from repertory.core import config as common\ncommon.pydantic", "repertory.core.config.pydantic"),
        ("from repertory.core.spaces import pick", "repertory.core.spaces.pick"),
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source, found):
    assert private_names_used(source) == [found]


@pytest.mark.parametrize(
    "path", [*(f"core.{name}" for name in KIT), *(f"agents.{file.stem}" for file in AGENT_FILES)]
)
def test_every_public_name_has_a_docstring(path):
    module = importlib.import_module(f"repertory.{path}")
    assert [name for name in module.__all__ if not has_docstring(module, name)] == []


def test_type_checkers_and_the_package_offer_the_same_public_names():
    *imports, listed = ast.parse((CORE / "__init__.pyi").read_text()).body
    assert sorted(ast.literal_eval(listed.value)) == sorted(core.__all__)
    for node in imports:
        if node.module:
            module = importlib.import_module(f"repertory.core.{node.module}")
            for alias in node.names:
                assert alias.name in module.__all__
                assert getattr(core, alias.name) is getattr(module, alias.name)


def test_importing_the_package_loads_no_jax_until_a_name_needs_it():
    program = (
        "import sys, repertory.core as core; print('jax' in sys.modules); "
        "core.Agent; print('jax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True"]


USERS_FILE = """\
from repertory.core import Chunk, Trainer, n_step, networks

reveal_type(Trainer({}, {}))
reveal_type(n_step)
reveal_type(networks.FORBIDDEN)


def wrong(chunk: Chunk) -> None:
    n_step(chunk, "0.99")
"""


@pytest.mark.slow
@pytest.mark.oldest
def test_a_type_checker_sees_real_types_from_a_users_file(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mine.py").write_text(USERS_FILE)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--strict",
            "--follow-imports=silent",
            "--no-site-packages",
            "mine.py",
        ],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(CORE.parents[1])},
        capture_output=True,
        text=True,
    )
    *revealed, error, summary = done.stdout.splitlines()
    assert len(revealed) == 3, done.stdout
    assert '"repertory.core.trainer.Trainer"' in revealed[0]
    assert "repertory.core.returns.Transition" in revealed[1]
    assert revealed[2].endswith('float"')
    assert 'Argument 2 to "n_step" has incompatible type "str"' in error
    assert summary.startswith("Found 1 error")


@pytest.mark.parametrize(
    ("context", "in_training"),
    [(Context(), True), (Context(validating=True), False), (Context(greedy=True), True)],
    ids=["learning", "validating", "greedy"],
)
def test_only_validation_takes_the_trainers_networks_out_of_training_mode(context, in_training):
    def network(training):
        return hk.get_parameter("w", (), init=jnp.zeros) + training

    def loss(config, net, target, batch, key):
        return net.mode(), Report()

    trainer = Trainer({"mode": Network(network)}, {"mode": Objective(loss, {"mode": optax.sgd(0.1)})})
    key = jax.random.PRNGKey(0)
    _, report = jax.jit(trainer.step)(trainer.init(key), (), context, key)
    assert report.metrics["mode/loss"] == in_training


@pytest.mark.slow
def test_the_learner_says_when_it_validates_and_is_never_greedy(tmp_path):
    def make_agent(task):
        agent = bc.make_agent(task, bc.Config(hidden=(4,), batch=8))

        def update(state, batches, context, key):
            flags = {"validating": jnp.float32(context.validating), "greedy": jnp.float32(context.greedy)}
            state, report = agent.update(state, batches, context, key)
            return state, Report({**report.metrics, **flags})

        return dataclasses.replace(agent, update=update)

    rows = []
    dataset = {
        "observations": np.zeros((40, 4), np.float32),
        "actions": np.arange(40) % 2,
        "terminals": np.ones(40),
    }
    settings = {"steps": 16, "validation": 0.25, "eval_episodes": 1, "launcher": "inline", "out": tmp_path}
    repertory.train(make_agent, "CartPole-v1", dataset=dataset, callback=rows.append, **settings)
    (row,) = (row for row in rows if "validation_loss" in row)
    assert (row["validating"], row["greedy"]) == (0, 0)
    assert (row["validation/validating"], row["validation/greedy"]) == (1, 0)
