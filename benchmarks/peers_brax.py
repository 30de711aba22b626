"""Brax's side of accelerator.py: its PPO, under a Stopwatch.

    python benchmarks/peers_brax.py brax/ID|playground/ID SETTINGS_AS_JSON

The settings are those that Repertory gets.
"""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
from brax import envs
from brax.training.agents.ppo import networks, train
from stopwatch import Stopwatch

_ROUNDS_OF_AN_EPOCH, _EPOCHS = 8, 1_000


def environment(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    library, _, env_id = name.partition("/")
    if library == "brax":
        return {"environment": envs.get_environment(env_id, **kwargs)}
    from mujoco_playground import registry, wrapper

    env = registry.load(env_id, config_overrides={"impl": "jax", **kwargs})
    return {"environment": env, "wrap_env_fn": wrapper.wrap_for_brax_training}


def main(name: str, settings: dict[str, Any]) -> None:
    if not hasattr(jax, "device_put_replicated"):  # Brax 0.14 calls it, and jax 0.11 has removed it.
        jax.device_put_replicated = lambda tree, _: jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)
    rollouts, length, minibatch, hidden = (
        settings[f"agent.{each}"] for each in ("rollouts", "length", "minibatch", "hidden")
    )
    stopwatch, steps_of_an_epoch = Stopwatch(), _ROUNDS_OF_AN_EPOCH * rollouts * length
    train.train(
        **environment(name, settings.get("env_kwargs", {})),
        num_timesteps=_EPOCHS * steps_of_an_epoch,
        num_evals=_EPOCHS + 1,
        run_evals=False,
        max_devices_per_host=1,
        episode_length=1_000,
        num_envs=rollouts,
        unroll_length=length,
        batch_size=minibatch // length,
        num_minibatches=rollouts * length // minibatch,
        num_updates_per_batch=settings["agent.epochs"],
        learning_rate=3e-4,
        discounting=0.99,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=hidden,
            value_hidden_layer_sizes=hidden,
            activation=jax.nn.relu,
        ),
        # Its second epoch compiles again.
        progress_fn=lambda steps, metrics: stopwatch(steps) if steps > steps_of_an_epoch else None,
    )


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
