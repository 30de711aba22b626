"""`repertory serve`."""

from pathlib import Path
from typing import Any

import click

import repertory
from repertory.cli import options
from repertory.cli.command import Command
from repertory.core.errors import UsageError
from repertory.launch.settings import overrides


@click.command(
    "serve",
    cls=Command,
    usage="AGENT ENV --port PORT [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
)
@options.trust
@options.new_run
def command(agent: str, env: str, out: str | None, config: str | None, **settings: Any) -> None:
    """Train with a port open for actors to join. If --out already holds this run, resume it."""
    if settings["port"] is None and "port" not in overrides.as_layer(config)[0]:
        raise UsageError("Give the port that actors will join, with --port.")
    from repertory.store import run_folder

    has_begun = out and run_folder.holds(Path(out).expanduser(), agent, env)
    start: Any = repertory.resume if has_begun else repertory.train
    start(agent=agent, env=env, out=out, config=config, **options.given(settings))
