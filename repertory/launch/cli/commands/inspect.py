"""`repertory inspect`."""

import contextlib
import json
from pathlib import Path
from typing import Any

import click

from repertory.cli import options
from repertory.cli.command import Command
from repertory.core.errors import UsageError


def _from_json(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"should be JSON, not {text!r}", context, parameter) from error


@click.command("inspect", cls=Command, usage="DIR --observation JSON [flags]", lists=options.RUN_FOLDER_HELP)
@options.saved_policy
@click.option(
    "--observation",
    metavar="JSON",
    required=True,
    callback=_from_json,
    help="one observation, or several stacked",
)
@click.option("--mask", metavar="JSON", callback=_from_json, help="its action mask, if the policy takes one")
def command(
    out: Path, best: bool, agent: str | None, player: str | None, observation: Any, mask: Any
) -> None:
    """Print an agent's Q-values, values and action probabilities for an observation, as JSON."""
    import numpy as np

    from repertory.store import loaded_agent, saved_policy

    loaded, found = loaded_agent.LoadedAgent(saved_policy.choose(out, best), agent, player), {}
    for name in ("q_values", "values", "action_probabilities"):
        try:
            with contextlib.suppress(loaded_agent.Unavailable):
                numbers = getattr(loaded, name)(observation, mask=mask)
                found[name] = np.where(np.isfinite(numbers), numbers, None).tolist()  # type: ignore[call-overload]
        except ValueError as error:
            raise UsageError(str(error)) from error
    if not found:
        raise UsageError("This agent has no Q-values, no values and no action probabilities.")
    print(json.dumps(found))
