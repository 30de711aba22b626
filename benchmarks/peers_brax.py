"""Brax's side of accelerator.py: its PPO, under a Stopwatch.

    python benchmarks/peers_brax.py brax/ID|playground/ID SETTINGS_AS_JSON

The settings are those that Repertory gets. If they have a `goal`, it trains with Brax's own settings instead,
and ends when an evaluation reaches that.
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
# From Brax's training notebook. Playground has its own in its package.
_ANT = {"num_timesteps": 50_000_000, "reward_scaling": 10, "episode_length": 1_000, "unroll_length": 5}
_ANT |= {"num_minibatches": 32, "num_updates_per_batch": 4, "num_envs": 4_096, "batch_size": 2_048}
_ANT |= {"discounting": 0.97, "learning_rate": 3e-4, "entropy_cost": 1e-2, "normalize_observations": True}
_TOY = {"num_timesteps": 16, "episode_length": 5, "unroll_length": 2, "num_envs": 4, "batch_size": 4}
_TOY |= {"num_minibatches": 1, "num_updates_per_batch": 1, "num_eval_envs": 4, "num_evals": 1}


def environment(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    library, _, env_id = name.partition("/")
    if library == "brax":
        return {"environment": envs.get_environment(env_id, **kwargs)}
    from mujoco_playground import registry, wrapper

    env = registry.load(env_id, config_overrides={"impl": "jax", **kwargs})
    return {"environment": env, "wrap_env_fn": wrapper.wrap_for_brax_training}


def race(name: str, env_kwargs: dict[str, Any], goal: float, is_toy: bool) -> None:
    own = _ANT
    if name.startswith("playground/"):
        from mujoco_playground.config import dm_control_suite_params

        own = dm_control_suite_params.brax_ppo_config(name.partition("/")[2]).to_dict()

    def stop_at_goal(steps: int, metrics: dict[str, Any]) -> None:
        if metrics["eval/episode_reward"] >= goal:
            sys.exit(0)

    # With its own ten evaluations, it would pass the goal by up to a tenth of its budget.
    settings = {**own, "num_evals": 31, **(_TOY if is_toy else {})}
    train.train(**environment(name, env_kwargs), **settings, max_devices_per_host=1, progress_fn=stop_at_goal)
    sys.exit(f"It did not reach {goal}.")


def throughput(name: str, settings: dict[str, Any]) -> None:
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
    if not hasattr(jax, "device_put_replicated"):  # Brax 0.14 calls it, and jax 0.11 has removed it.
        jax.device_put_replicated = lambda tree, _: jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)
    if "goal" in (given := json.loads(sys.argv[2])):
        race(sys.argv[1], **given)
    throughput(sys.argv[1], given)
