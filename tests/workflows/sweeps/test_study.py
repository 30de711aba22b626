"""A study goes on after a crash has cut its journal short."""

import pytest
from optuna.distributions import FloatDistribution

from repertory.workflows.sweeps.study import Dimension, Study


def run_until(out, total):
    study = Study(out, {"agent.discount": Dimension(FloatDistribution(0, 1), {})}, "eval_return", 0, {})
    numbers = []
    for trial, _ in study.left_to_run(total):
        study.complete(trial, trial.number)
        numbers.append(trial.number)
    return numbers


@pytest.mark.parametrize(("lost", "failed_starts", "left"), [(1, 0, [2]), (30, 0, [1, 2]), (30, 2, [1, 2])])
def test_a_study_goes_on_from_the_last_whole_line(lost, failed_starts, left, tmp_path):
    run_until(tmp_path, 2)
    data = (tmp_path / "study.log").read_bytes()
    # Every start writes a line like the first.
    (tmp_path / "study.log").write_bytes(data[:-lost] + data.splitlines(keepends=True)[0] * failed_starts)
    assert run_until(tmp_path, 3) == left
    assert run_until(tmp_path, 4) == [3]


def test_a_study_that_lacks_a_later_setting_goes_on_with_the_value_that_it_had_in_effect(tmp_path):
    def opened(**settings):
        return Study(tmp_path, {}, "eval_return", 0, {"steps": 5, **settings})

    opened()
    assert opened(raw_observations=False, action_unit="none").ended == 0
    with pytest.raises(ValueError, match=r"differs in raw_observations\."):
        opened(raw_observations=True, action_unit="none")


def test_damage_in_the_middle_is_refused_and_no_later_trial_is_dropped(tmp_path):
    run_until(tmp_path, 2)
    lines = (tmp_path / "study.log").read_bytes().splitlines(keepends=True)
    damaged = b"".join([*lines[:2], b"{\n", *lines[3:]])
    (tmp_path / "study.log").write_bytes(damaged)
    with pytest.raises(ValueError, match="Cannot open the study"):
        run_until(tmp_path, 3)
    assert (tmp_path / "study.log").read_bytes().startswith(damaged)
