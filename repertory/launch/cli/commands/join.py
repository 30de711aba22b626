"""`repertory join`."""

from pathlib import Path
from typing import Any

import click
import pydantic

from repertory.cli import options
from repertory.cli.command import Command
from repertory.settings.run_settings import DEFAULT_KEY


@click.command(
    "join",
    cls=Command,
    usage="HOST:PORT [flags]",
    lists={"Arguments": {"HOST:PORT": "the host that runs `repertory serve`, and its --port"}},
)
@click.argument("address", metavar="HOST:PORT")
@options.whole_number("--actors", 1, "number of actors on this host (default: one for each CPU core)")
@click.option("--key", metavar="FILE", help=f"a copy of the server's key (default: {DEFAULT_KEY})")
@click.option("--agent", metavar="AGENT", help="the run's agent, if it is not built in")
@click.option("--env", metavar="ENV", help="the run's environment, if it is not one of Gymnasium's")
@click.option("--env-kwargs", metavar="JSON", help="arguments for the environment, in place of the run's")
@click.option("--wrapper", metavar="SPEC", multiple=True, help="the run's wrappers, if it has any")
@click.option(
    "--patience",
    metavar="SECONDS",
    default="900",
    callback=options.converted_to(pydantic.PositiveFloat | None, "a number above 0, or none"),
    help="how long to wait for a server that does not answer; none sets no limit (default: 900)",
)
@click.option("--out", metavar="DIR", type=Path, help="keep the actors' logs in DIR/logs")
def command(actors: int | None, env_kwargs: str | None, wrapper: Any, **arguments: Any) -> None:
    """Run actors for a `repertory serve` on another host."""
    from repertory.launch.launchpad import joining

    own = options.given({"actors": actors, "env_kwargs": env_kwargs, "wrapper": wrapper})
    joining.join(**arguments, **own)
