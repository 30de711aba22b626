"""`repertory resume`."""

from typing import Any

import click

import repertory
from repertory.cli import options
from repertory.cli.command import Command


@click.command(
    "resume",
    cls=Command,
    usage="DIR [flags]",
    lists=options.RUN_FOLDER_HELP,
    takes_agent_flags=True,
    epilog="Settings that are not given stay as in the run's config.toml. --agent.FIELD works too.",
)
@click.argument("out", metavar="DIR")
@click.option("--agent", metavar="AGENT", help="your own agent's factory, if it cannot be found by name")
@options.replacement_env
@options.trust
@options.run_settings(show_defaults=False)
def command(out: str, agent: str | None, env: str | None, config: str | None, **settings: Any) -> None:
    """Continue a run from its last checkpoint."""
    repertory.resume(out=out, agent=agent, env=env, config=config, **options.given(settings))
