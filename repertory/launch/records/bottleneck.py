"""Names the part of the work that limits a run's throughput, and the setting to change."""

from collections.abc import Collection, Mapping
from typing import Any

from repertory.loops.metrics import PARTS

_SETTINGS = {"replay": ("pack", "length"), "update": ("replay_ratio", "epochs", "batch", "hidden")}


def _shares(row: Mapping[str, Any]) -> dict[str, float]:
    """Only an inline run has a share for evaluation, since only there does it hold up training."""
    return {part: row[f"time/{part}"] for part in (*PARTS, "evaluation") if f"time/{part}" in row}


def name(row: Mapping[str, Any]) -> str | None:
    """The part with the largest share of the actors' or the learner's time, if the row has those shares."""
    shares = _shares(row)
    return max(shares, key=lambda part: shares[part]) if "update" in shares else None


def advice(row: Mapping[str, Any], settings: Collection[str]) -> str:
    """Two or three sentences for the user. `settings` are the names of the agent's settings."""
    part = str(name(row))
    known = [each.replace("_", "-") for each in _SETTINGS.get(part, ()) if each in settings]
    own = " or ".join(f"--agent.{each}" for each in known[:2])
    change = {
        "env": "Raise --actors, in processes of their own, if cores are spare or the env mostly waits.",
        "acting": "Raise --envs-per-actor, so that each call of the policy serves more of them.",
        "replay": f"Raise {own or 'the size of an item'}.",
        "update": f"Lower {own or 'the work in an update'}.",
        "evaluation": "Raise --eval-every, or lower --eval-episodes.",
    }[part]
    shares = ", ".join(f"{each} {share:.0%}" for each, share in _shares(row).items())
    return f"Time: {shares}. The bottleneck is {part}. {change}"
