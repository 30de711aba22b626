"""`repertory train`."""

from typing import Any

import click

import repertory
from repertory.cli import options
from repertory.cli.command import Command


@click.command(
    "train",
    cls=Command,
    usage="AGENT ENV [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
)
@options.trust
@options.new_run
def command(agent: str, env: str, out: str | None, config: str | None, **settings: Any) -> None:
    """Train an agent."""
    repertory.train(agent=agent, env=env, out=out, config=config, **options.given(settings))
