"""A program written against a release keeps working: its names, signatures, settings, commands and flags."""

import importlib
import json

import harness
import pytest
import surface

import repertory

RELEASE = harness.FIXTURES / "release-0.1.0"
# docs/agents.md says how to ask for the released values. Stored runs keep theirs: see test_released_runs.py.
BETTER_DEFAULTS = {"ppo": {"length": 256, "learning_rate": 3e-4}}


def pinned(part):
    return json.loads((RELEASE / f"{part}.json").read_text())


def broken_calls(old, new):
    """Why a call that fitted the old parameters might not fit the new ones, or might mean something else."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if kind != "KEYWORD_ONLY" and (new_kind != kind or (new_place != place and kind != "VAR_KEYWORD")):
            yield f"{name} has moved"
        if default is not None and new_default != default:
            yield f"{name} has another default"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def breaks(path, old, new):
    if "parameters" in old:
        yield from (f"{path}: {why}" for why in broken_calls(old["parameters"], new.get("parameters", [])))
    for name, member in old.get("members", {}).items():
        if name in new.get("members", {}):
            yield from breaks(f"{path}.{name}", member, new["members"][name])
        else:
            yield f"{path}.{name} is gone"


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda a, b=1, *, c=2, d=3: None, None),
        (lambda a, *, c=2: None, "b is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, new=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, b=1, *, c=3: None, "c has another default"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
    ],
)
def test_the_comparison_finds_each_kind_of_break(changed, why):
    released = surface.parameters(lambda a, b=1, *, c=2: None)
    assert list(broken_calls(released, surface.parameters(changed))) == ([why] if why else [])


@pytest.mark.parametrize("path", pinned("names"))
def test_every_released_name_is_there_and_takes_the_same_arguments(path):
    module, released = importlib.import_module(path), pinned("names")[path]
    now = {name: surface.describe(getattr(module, name)) for name in released if hasattr(module, name)}
    better = BETTER_DEFAULTS.get(path.rpartition(".")[2], {})
    allowed = {f"{path}.Config: {name} has another default" for name in better}
    assert set(breaks(path, {"members": released}, {"members": now})) == allowed


def test_a_loaded_policy_has_its_released_methods():
    now = surface.describe(type(repertory.load_policy(RELEASE / "runs/dqn")))
    assert list(breaks("policy", {"members": pinned("loaded_policy")}, now)) == []


@pytest.mark.parametrize("agent", pinned("settings"))
def test_every_released_setting_has_its_default_and_its_flag(agent):
    released, now = pinned("settings")[agent], surface.settings(agent)
    assert {name: now.get(name, "gone") for name in released} == {
        **released,
        **BETTER_DEFAULTS.get(agent, {}),
    }
    typed = f"ppo+{agent}" if agent in ("airl", "gail", "rnd") else agent.replace("_", "-")
    assert {f"--agent.{name.replace('_', '-')}" for name in released} <= set(surface.flags("train", typed))


@pytest.mark.parametrize("command", pinned("flags"))
def test_every_released_command_has_its_flags(command):
    assert set(pinned("flags")[command]) <= set(surface.flags(*command.split()))
