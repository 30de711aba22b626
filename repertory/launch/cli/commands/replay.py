"""`repertory replay`."""

import click

from repertory.cli.command import Command
from repertory.core.errors import UsageError
from repertory.settings import fields
from repertory.settings.run_settings import DEFAULT_KEY, RunSettings


@click.command("replay", cls=Command, usage="--port PORT [flags]")
@click.option("--port", "text", metavar="PORT", required=True, help="the port to listen on")
@click.option("--key", metavar="FILE", help=f"the key that other hosts need (default: {DEFAULT_KEY})")
def command(text: str, key: str | None) -> None:
    """Run only the replay server, for a `repertory serve --replay-host`."""
    port = fields.override(RunSettings(), {"port": text}).port
    if port is None:
        raise UsageError("Give a port.")
    from repertory.launch.registry import LAUNCHERS

    if not LAUNCHERS["launchpad"].is_installed():
        raise UsageError(f"`replay` {LAUNCHERS['launchpad'].requirement}.")
    from repertory.launch.launchpad import replay_host

    replay_host.serve(port, key)
