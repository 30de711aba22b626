"""`repertory replay`."""

import click

from repertory.core.errors import UsageError
from repertory.launch.cli.command import Command
from repertory.launch.settings import fields
from repertory.launch.settings.run_settings import RunSettings


@click.command("replay", cls=Command, usage="--port PORT")
@click.option("--port", "text", metavar="PORT", required=True, help="the port to listen on")
def command(text: str) -> None:
    """Run only the replay server, for a `repertory serve --replay-host`."""
    port = fields.override(RunSettings(), {"port": text}).port
    if port is None:
        raise UsageError("Give a port.")
    from repertory.launch.launchers.registry import LAUNCHERS

    if not LAUNCHERS["launchpad"].is_installed():
        raise UsageError(f"`replay` {LAUNCHERS['launchpad'].requirement}.")
    from repertory.launch.multihost import replay_host

    replay_host.serve(port)
