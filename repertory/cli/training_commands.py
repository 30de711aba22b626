"""`repertory sweep`."""

from collections.abc import Sequence
from typing import Any

import click

import repertory
from repertory.cli import options
from repertory.cli.command import Command


@click.command(
    "sweep",
    cls=Command,
    usage="AGENT ENV --seeds N [--vary KEY=A,B,...]... [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
    epilog="Run it again with the same --out to go on with the runs that have not finished.",
)
@click.argument("agent")
@click.argument("env")
@options.whole_number("--seeds", 1, "number of seeds for each setting, counting up from --seed", default=1)
@click.option(
    "--vary",
    metavar="KEY=A,B,...",
    multiple=True,
    help="a setting and its values, as in agent.learning-rate=1e-4,1e-3; repeat it for a grid",
)
@options.whole_number(
    "--jobs", 1, "number of runs at a time; compiled, a setting's seeds count as one", default=1
)
@click.option("--out", metavar="DIR", help="the folder for all run folders (default: a new one under runs/)")
@options.trust
@options.run_settings()
def command(
    agent: str,
    env: str,
    seeds: int,
    vary: Sequence[str],
    jobs: int,
    out: str | None,
    config: str | None,
    **settings: Any,
) -> None:
    """Train several seeds, for each point in a grid of settings, and write one report."""
    repertory.sweep(
        agent, env, seeds=seeds, vary=vary, jobs=jobs, out=out, config=config, **options.given(settings)
    )
