"""What is particular to the compiled loop's form for an accelerator. Other tests run both forms."""

import agents
import counting
import harness
import jax
import jax.numpy as jnp
import jax_envs
import numpy as np
import pytest
from jax.extend import core

import repertory
from repertory.core import Queue, accelerator
from repertory.loops.compiled.device_actor import SeedAxis
from repertory.loops.compiled.program import HostInputs, Limits, Program
from repertory.loops.progress import StepCount
from repertory.settings import settings_file


def traced_call(agent, env, /, **settings):
    experiment = harness.experiment(agent, env, launcher="compiled", **settings)
    program = Program(experiment, experiment.env.maker.jax_env(0), SeedAxis(1), experiment.open_devices())
    state = jax.eval_shape(program.init, np.zeros((1, 4, 2), np.uint32), {})
    host = HostInputs(np.ones(1, bool), StepCount.of([1]), np.zeros(1, np.int32), np.zeros(1, np.float32), {})
    return jax.jit(program.advance).trace(state, host, Limits(np.int32(1), np.int32(1)), ())


def turns_and_branches(traced):
    """Those that run one after another, with a single turn of any loop that has no fixed length."""
    if isinstance(traced, tuple):
        return sum(map(turns_and_branches, traced), np.zeros(2))
    total = np.zeros(2)
    for each in traced.eqns if isinstance(traced, core.Jaxpr | core.ClosedJaxpr) else ():
        name, inside = each.primitive.name, turns_and_branches(tuple(each.params.values()))
        if name == "scan":
            total += each.params["length"] * (inside + [1 / each.params["unroll"], 0])  # noqa: RUF005
        else:
            total += inside + [name == "while", name == "cond"]  # noqa: RUF005
    return total


def test_a_round_of_ppo_has_a_fifth_of_the_turns_and_no_branch(monkeypatch):
    settings, found = settings_file.read_file(harness.ROOT / "benchmarks/workloads/ppo.toml"), {}
    for form in "cpu", "accelerator":
        monkeypatch.setenv(accelerator.FORM, form)
        traced = traced_call("ppo", "gymnax/CartPole-v1", **settings)
        found[form] = turns_and_branches(traced.jaxpr).round().tolist()
    assert found == {"cpu": [274, 128], "accelerator": [34, 0]}
    # Lowering for a GPU adds no loop or branch of its own: these are the round, its rollout and its updates.
    lowered = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert lowered.count("stablehlo.while") <= 4 and "stablehlo.case" not in lowered


class Costly(jax_envs.Counting):
    """Its reset and its step each take as many more operations as they are told to."""

    reset_work = step_work = 0

    def initial(self, rng, params=None):
        return {**super().initial(rng), "spent": self.spend(jnp.float32(1), self.reset_work)}

    def transition(self, state, action, rng, params=None):
        return {**super().transition(state, action, rng), "spent": self.spend(state["spent"], self.step_work)}

    def spend(self, number, turns):
        return jax.lax.scan(lambda number, _: (jnp.sin(number), None), number, length=turns)[0]


@pytest.mark.usefixtures("accelerator_form")
@pytest.mark.parametrize(("reset_work", "step_work"), [(400, 500), (400, 0)], ids=["spares", "when needed"])
def test_a_costly_reset_is_behind_a_branch_and_every_episode_still_starts_afresh(
    reset_work, step_work, tmp_path
):
    agent, kwargs = (
        agents.recording_agent(Queue(length=12, batch=4), 40),
        {"reset_work": reset_work, "step_work": step_work},
    )
    assert turns_and_branches(traced_call(agent, Costly, env_kwargs=kwargs).jaxpr)[1] == 12
    result = repertory.train(agent, Costly, steps=400, eval_episodes=0, env_kwargs=kwargs, out=tmp_path)
    steps = jax_envs.assert_counted(counting.kept(harness.final_state(tmp_path)))
    assert len(set(steps)) == len(steps) == result.env_steps


@pytest.mark.usefixtures("accelerator_form")
def test_spares_save_most_resets_among_many_environments(tmp_path):
    resets = []

    class Falling(Costly):
        max_episode_steps = 1000

        def initial(self, rng, params=None):
            jax.debug.callback(lambda: resets.append(None))
            return super().initial(rng)

        def terminal(self, state, rng, params=None):
            return state["time"] == 20 + state["name"] % 20

    agent, kwargs = (
        agents.recording_agent(Queue(length=16, batch=64), 1),
        {"reset_work": 400, "step_work": 500},
    )
    result = repertory.train(agent, Falling, steps=10_000, eval_episodes=0, env_kwargs=kwargs, out=tmp_path)
    assert harness.last(tmp_path, "episodes") > 250 and 5 < len(resets) <= 1 + result.updates


@pytest.mark.slow
def test_both_forms_make_the_same_update_and_resume_each_others_checkpoints(tmp_path, monkeypatch):
    """With one minibatch, the order of its steps does not matter. All other random numbers are equal."""
    agent = {"length": 16, "minibatch": 128, "epochs": 3, "hidden": [8], "schedule": "constant"}
    for first, second in ("cpu", "accelerator"), ("accelerator", "cpu"):
        monkeypatch.setenv(accelerator.FORM, first)
        repertory.train("ppo", jax_envs.Delayed, steps=300, out=tmp_path / first, config={"agent": agent})
        monkeypatch.setenv(accelerator.FORM, second)
        assert repertory.resume(tmp_path / first, steps=600).updates == 7
    one, other = (harness.final_state(tmp_path / form) for form in ("cpu", "accelerator"))
    assert one.keys() == other.keys()
    for name, array in one.items():
        np.testing.assert_allclose(other[name], array, rtol=1e-3, atol=1e-5, err_msg=name)
    norms = [harness.last(tmp_path / form, "actor_critic/weight_norm") for form in ("cpu", "accelerator")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
