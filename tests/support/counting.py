"""Checks the windows that a recording_agent has kept from the Counting environment."""

import json

import envs
import numpy as np

LENGTHS = (1, 2, 3, 4, 7)  # With a window of 3: one, one less, as many, one more, and many more.
FIRST, TERMINAL, REWARD = map(np.array, zip(*envs.counting_rows(LENGTHS, 5000), strict=True))
AGE = np.arange(5000) - np.maximum.accumulate(np.where(FIRST, np.arange(5000), 0))


def kept(state):
    """The recording_agent's windows, from its state or from a checkpoint of it."""
    state = {name.strip("[']"): np.asarray(value) for name, value in state.items()}
    count = state.pop("count")
    assert 0 < count <= len(state["obs"])
    return {name: value[:count].reshape(-1, *value.shape[2:]) for name, value in state.items()}


def assert_unaltered(windows):
    rows = windows["obs"][:, :, 1]
    steps = rows[:, :-1]
    assert (np.diff(rows) == 1).all() and (np.diff(windows["obs"][:, :, 0]) == 0).all()
    expected = {
        "first": FIRST[rows],
        "terminal": TERMINAL[steps],
        "reward": REWARD[steps],
        "action": steps % 3,
    }
    expected.update(age=AGE[steps], carry=AGE[rows[:, 0]])
    for name, values in expected.items():
        np.testing.assert_array_equal(windows[name], values, name)
    np.testing.assert_array_equal(windows["weight"] > 0, ~FIRST[rows[:, 1:]])


def steps_in_diaries(folder):
    """The steps that all copies of Counting took, less the one with which the launcher tries its own."""
    return sum(json.loads(file.read_text())["steps"] for file in folder.glob("*.json")) - 1


def rows_by_env(windows, which):
    seeds, rows = windows["obs"][:, 0, 0], windows["obs"][:, which, 1]
    return {seed: sorted(rows[seeds == seed].ravel()) for seed in set(seeds)}
