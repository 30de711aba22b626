"""`repertory check`."""

from typing import Any

import click

from repertory.cli import options
from repertory.cli.command import Command
from repertory.store.result import RunFailed


@click.command("check", cls=Command, usage="AGENT [flags]", lists=options.AGENT_HELP, takes_agent_flags=True)
@click.argument("agent")
@options.whole_number("--seed", 0, "the seed of each task's run", default=0)
@options.whole_number(
    "--steps", 1, "steps on each task; raise it if the agent learns slowly (default: depends on the agent)"
)
def command(agent: str, **settings: Any) -> None:
    """Train an agent on tiny tasks with known answers, and say which abilities it lacks."""
    from repertory.launch.runs import check_agent

    if failed := check_agent.check(agent=agent, **options.given(settings)):
        raise RunFailed(f"The agent fails: {', '.join(failed)}. If it only learns slowly, raise --steps.")
