"""`--init-from` keeps the source's return while it learns, and across a resume."""

import itertools
import shutil

import envs
import games
import harness
import numpy as np
import pytest

import repertory
from repertory.runtime import file_io, trees
from repertory.store import checkpoint
from repertory.workflows import probes

DQN = harness.FIXTURES / "launchpad-dqn-1"
INLINE = {"launcher": "inline"}
RANDOM_PENDULUM = -1_200


def region_of(out):
    state, start = harness.final_state(out), trees.TRUST_REGION
    return {name.removeprefix(start + "."): each for name, each in state.items() if name.startswith(start)}


def damage(folder):
    (file := folder / "state.safetensors").write_bytes(file.read_bytes()[:-1] + b"?")


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    out = tmp_path_factory.mktemp("sac")
    return repertory.train("sac", "Pendulum-v1", steps=6_000, eval_every=2_000, out=out, **INLINE)


@pytest.mark.slow
def test_no_evaluation_falls_a_fifth_of_the_way_to_random_play(pendulum, tmp_path):
    settings = {"steps": 2_500, "eval_every": 250, **INLINE}
    repertory.train("sac", "Pendulum-v1", init_from=pendulum.out / "best", out=tmp_path, **settings)
    returns = harness.series(tmp_path, "eval_return")
    assert pendulum.eval_return > -300 and len(returns) >= 10
    assert min(returns) > pendulum.eval_return - (pendulum.eval_return - RANDOM_PENDULUM) / 5
    assert max(harness.series(tmp_path, "fine_tuning/distance")) > 0.004, "the policy never moved"


@pytest.mark.slow
def test_a_mediocre_source_improves(tmp_path):
    """The source's actions are 0.25 from the best in each of three dimensions. `flash-sac` has batch norm."""
    data = probes.demonstrations(probes.Aim, at_random=False, steps=300)
    data["actions"] += np.float32([0.125, 2.5, 0.5])
    source = repertory.train("bc", probes.Aim, dataset=data, steps=500, out=tmp_path / "a", **INLINE)
    small = {"agent.warmup": 300, "agent.batch": 64, "agent.actor_width": 16, "agent.critic_width": 32}
    repertory.train(
        "flash-sac", probes.Aim, init_from=source.out, steps=3_000, out=tmp_path / "b", **INLINE, **small
    )
    returns = harness.series(tmp_path / "b", "eval_return")
    assert source.eval_return == pytest.approx(-3 / 16, abs=0.03)
    assert min(returns) > -0.25 and returns[-1] > -0.1


@pytest.mark.slow
def test_a_policy_with_the_same_layers_under_other_names_is_copied_and_still_explores(tmp_path):
    data, settings = (
        probes.demonstrations(probes.Aim, at_random=False, steps=300),
        {"eval_episodes": 0, **INLINE},
    )
    small = {"agent.hidden": [8], "agent.learning_rate": 0.03}
    source = repertory.train(
        "bc", probes.Aim, dataset=data, steps=500, out=tmp_path / "a", **settings, **small
    )
    out = repertory.train(
        "ppo", probes.Aim, init_from=source.out, steps=1, out=tmp_path / "b", **settings
    ).out
    ours, theirs = checkpoint.read_arrays(out / "checkpoints/000001"), harness.final_state(source.out)

    def array(arrays, ending):
        return next(each for name, each in arrays.items() if ".nets" in name and name.endswith(ending))

    np.testing.assert_array_equal(array(ours, "['linear']['w']"), array(theirs, "['linear']['w']"))
    assert np.exp(array(ours, "['log_std']")) == pytest.approx(0.1)
    assert np.exp(array(theirs, "['log_std']")).max() < 0.05


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("fine-tuned"), {"agent.warmup": 100, "eval_episodes": 2}
    return repertory.train("dqn", "CartPole-v1", init_from=DQN, steps=500, out=out, **INLINE, **settings).out


def test_a_resume_goes_on_with_the_same_trust_region(fine_tuned, tmp_path):
    out = shutil.copytree(fine_tuned, tmp_path / "run")
    before = region_of(out)
    repertory.resume(out, steps=800, **INLINE)
    after = region_of(out)
    assert after["frozen_until"] == before["frozen_until"] == 200
    assert after["source_score"] == before["source_score"] > before["untrained_score"]
    assert max(harness.series(out, "fine_tuning/radius")) >= 0.05, "discrete actions have a wider region"
    assert after["evaluations"] > before["evaluations"] > 0


@pytest.mark.slow
def test_a_run_whose_checkpoint_has_no_trust_region_resumes_without_one(fine_tuned, tmp_path):
    """Earlier releases wrote such checkpoints."""
    out = shutil.copytree(fine_tuned, tmp_path / "run")
    last = checkpoint.folders(out / "checkpoints")[-1]
    arrays = checkpoint.read_arrays(last)
    plain = {name: each for name, each in arrays.items() if not name.startswith(trees.TRUST_REGION)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "_arrays", dict)  # They already have their stored names.
        manifest = checkpoint.verify(last)
        about = manifest.model_dump(include={"settings", "spaces", "item_layout"})
        checkpoint.save(out / "checkpoints", checkpoint.Snapshot(plain, manifest.progress), about, None, 2)
    assert repertory.resume(out, steps=800, **INLINE).status == "finished" and not region_of(out)


@pytest.mark.slow
@pytest.mark.parametrize(("damaged", "instead"), [(1, "earlier checkpoint 000001"), (2, "new weights")])
def test_a_damaged_checkpoint_of_the_source_is_named(fine_tuned, damaged, instead, tmp_path, capsys):
    source = shutil.copytree(fine_tuned, tmp_path / "source")
    for folder in (broken := checkpoint.folders(source / "checkpoints")[-damaged:]):
        damage(folder)
    settings = {"steps": 1, "eval_episodes": 0, **INLINE}
    repertory.train("dqn", "CartPole-v1", init_from=source / "best", out=tmp_path / "run", **settings)
    said = capsys.readouterr().err
    assert all(f"{folder} is damaged: state.safetensors" in said for folder in broken) and instead in said


@pytest.mark.slow
def test_best_gets_the_runs_critics_and_without_them_a_low_temperature(pendulum, tmp_path, capsys):
    def temperature(out):
        return np.exp(
            next(v for k, v in harness.final_state(out).items() if k.startswith(".nets['log_alpha"))
        )

    settings = {"steps": 1, "eval_episodes": 0, **INLINE}
    repertory.train("sac", "Pendulum-v1", init_from=pendulum.out / "best", out=tmp_path / "a", **settings)
    assert "'critic'" in capsys.readouterr().err.partition("takes")[2].partition("\n")[0]
    assert temperature(tmp_path / "a") == temperature(pendulum.out)
    alone = shutil.copytree(pendulum.out / "best", tmp_path / "alone")
    repertory.train("sac", "Pendulum-v1", init_from=alone, out=tmp_path / "b", **settings)
    assert temperature(tmp_path / "b") == pytest.approx(0.01)


@pytest.mark.slow
def test_a_run_that_ends_below_its_source_keeps_its_best_policy(tmp_path, capsys):
    class Fading(envs.Constant):
        """Each evaluation scores lower than the one before, whatever the policy does."""

        steps = itertools.count()

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -float(next(self.steps)), *rest

    settings = {"steps": 400, "agent.warmup": 50, "eval_episodes": 1, **harness.SMALL, **INLINE}
    source = repertory.train("dqn", envs.Constant, out=tmp_path / "a", **settings)
    result = repertory.train("dqn", Fading, init_from=source.out, out=tmp_path / "b", **settings)
    returns = harness.series(result.out, "eval_return")
    assert result.eval_return == returns[0] > returns[-1] and "keeps its best one" in capsys.readouterr().err
    stored = [(result.out / name / "params.safetensors").read_bytes() for name in ("policy", "best")]
    assert stored[0] == stored[1] and result.params_sha256 == source.params_sha256


@pytest.mark.slow
def test_a_game_starts_from_the_saved_policy_and_not_from_a_later_checkpoint(tmp_path):
    settings = {"self_play": True, "eval_episodes": 0, **harness.SMALL, **INLINE}
    source = repertory.train("dqn", games.Nim, steps=1_500, out=tmp_path / "a", **settings).out
    shutil.copytree(source / "policy", source / "best")
    repertory.resume(source, steps=2_500)
    out = repertory.train(
        "dqn", games.Nim, init_from=source / "best", steps=1, out=tmp_path / "b", **settings
    ).out
    ours, best, last = (
        {
            name: each
            for name, each in file_io.read_arrays(folder / "params.safetensors").items()
            if "pool" not in name
        }
        for folder in (out / "policy", source / "best", source / "policy")
    )
    assert any(not np.array_equal(best[name], last[name]) for name in best)
    assert all(np.array_equal(ours[name], best[name]) for name in best)


@pytest.mark.slow
@pytest.mark.parametrize("evaluated_before", [True, False])
def test_with_no_evaluations_the_region_goes_on_widening_and_never_narrows(
    evaluated_before, fine_tuned, tmp_path
):
    out, settings = tmp_path / "run", {"agent.warmup": 100, "eval_episodes": 0, **INLINE}
    if evaluated_before:
        shutil.copytree(fine_tuned, out)
    else:
        repertory.train("dqn", "CartPole-v1", init_from=DQN, steps=500, out=out, **settings)
    before = region_of(out)["widening"]
    repertory.resume(out, steps=50_000, eval_episodes=0, callback=lambda row: row["env_steps"] > 1_000)
    after = region_of(out)["widening"]
    assert after >= before and after > 1 and not region_of(out)["is_scored"]
