"""`repertory tune`."""

from collections.abc import Sequence
from typing import Any

import click

import repertory
from repertory.cli import options
from repertory.cli.command import Command


@click.command(
    "tune",
    cls=Command,
    usage="AGENT ENV --trials N [--search KEY=LOW:HIGH[:log] | KEY=A,B,...]... [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
    epilog="Run it again with the same --out to go on with the study.",
)
@click.argument("agent")
@click.argument("env")
@options.whole_number("--trials", 1, "number of runs in the whole study", required=True)
@click.option(
    "--search",
    metavar="KEY=RANGE",
    multiple=True,
    help="a setting, and LOW:HIGH, LOW:HIGH:log or A,B,...; repeat it for several (default: the agent's own)",
)
@click.option(
    "--metric", metavar="NAME", help="eval_success or eval_info/KEY, to maximise in place of eval_return"
)
@options.whole_number("--jobs", 1, "number of trials at a time", default=1)
@click.option("--out", metavar="DIR", help="the folder for the study (default: a new one under runs/)")
@options.trust
@options.run_settings()
def command(agent: str, env: str, search: Sequence[str], **settings: Any) -> None:
    """Search for an agent's best settings with Optuna, and write them to best.toml."""
    repertory.tune(agent, env, search=search, **options.given(settings))
