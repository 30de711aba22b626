"""What to change in a run, given the part that takes most of its time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from repertory.launch.supervision import display
from repertory.workflows.placement import Machine


class Here(NamedTuple):
    """What is known only at a run's end, and not from its folder. `useful_actors` is from `placement.py`."""

    machine: Machine
    has_images: bool
    useful_actors: int


def _own_flags(settings: Mapping[str, Any], *names: str) -> str:
    """The first two of these settings that the agent has."""
    return " or ".join(
        [f"--agent.{name.replace('_', '-')}" for name in names if f"agent.{name}" in settings][:2]
    )


def _more_envs(settings: Mapping[str, Any]) -> str:
    """An on-policy agent has no use for more environments than rollouts."""
    return _own_flags(settings, "rollouts") or "--envs"


def _for_env(settings: Mapping[str, Any], here: Here | None) -> str:
    if here is None or settings["port"] != "none":
        return "Raise --actors, in processes of their own, if cores are spare or the env mostly waits."
    is_inline, total = settings["launcher"] == "inline", settings["actors"] * settings["envs_per_actor"]
    if here.useful_actors > (busy := 1 if is_inline else settings["actors"]):
        launcher = "--launcher processes " * is_inline
        return f"Use more cores, with {launcher}--actors {here.useful_actors} --envs {total}."
    if here.machine.most_actors(takes_turns=False) >= 2 * busy and total <= 2 * busy:
        return f"Cores are spare, with too few environments to share. Raise {_more_envs(settings)}."
    return "More actors would help only if the env mostly waits."


def _for_acting(settings: Mapping[str, Any], here: Here | None) -> str:
    if here and here.has_images and settings["inference"] != "learner" and here.machine.accelerator:
        return "Act on the accelerator, with --inference learner."
    return f"Raise {_more_envs(settings)}, so that each call of the policy serves more environments."


def _for_replay(settings: Mapping[str, Any], here: Here | None) -> str:
    if settings.get("replay_on") == "host" and here and here.machine.accelerator:
        return "Keep replay on the accelerator if it fits, with --replay-on device."
    return f"Raise {_own_flags(settings, 'pack', 'length') or 'the size of an item'}."


def about(row: Mapping[str, Any], settings: Mapping[str, Any], here: Here | None = None) -> str:
    """A few sentences for the user, from a row of metrics that has the shares of time.

    `settings` has the run's, and the agent's as `agent.NAME`.
    """
    part, less = display.bottleneck(row), _own_flags(settings, "replay_ratio", "epochs", "batch", "hidden")
    change = {
        "env": lambda: _for_env(settings, here),
        "acting": lambda: _for_acting(settings, here),
        "replay": lambda: _for_replay(settings, here),
        "update": lambda: f"Lower {less or 'the work in an update'}, if it learns as well with less.",
        "evaluation": lambda: "Raise --eval-every, or lower --eval-episodes.",
    }[str(part)]()
    shares = ", ".join(f"{each} {share:.0%}" for each, share in display.shares_of_time(row).items())
    return f"Time: {shares}. The bottleneck is {part}. {change}"
