"""Factories with no name are told apart by what they would make, and not by where a run is kept."""

import argparse
import functools
import http
from pathlib import Path

import jax.numpy as jnp
import pytest

from repertory.job.origins import fingerprint

LEVEL = 1


def make():
    return LEVEL


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Path("easy"), Path("hard")),
        (http.HTTPStatus.OK, http.HTTPStatus.GONE),
        ({1}, {2}),
        (jnp.ones(2), jnp.zeros(2)),
        ({"a": 1}, {"a": 2}),
    ],
)
def test_factories_that_use_different_values_differ(one, other):
    for factory_for in (lambda value: lambda: value, lambda value: functools.partial(make, value)):
        assert (
            fingerprint(factory_for(one)) == fingerprint(factory_for(one)) != fingerprint(factory_for(other))
        )


def test_a_global_that_a_called_function_reads_counts(monkeypatch):
    before = fingerprint(lambda: make())
    monkeypatch.setitem(globals(), "LEVEL", 2)
    assert fingerprint(lambda: make()) != before


def test_only_what_the_code_reads_of_a_scripts_arguments_counts():
    def factory_for(env, number):
        args, run_name = argparse.Namespace(env=env, seed=number, tag=number), f"run-{number}"
        return lambda: (args.env, args.seed, run_name)

    assert (
        fingerprint(factory_for("a", 0))
        == fingerprint(factory_for("a", 1))
        != fingerprint(factory_for("b", 0))
    )
