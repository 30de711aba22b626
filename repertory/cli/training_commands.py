"""The commands that train on one host or several, and those that check an agent or the machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import pydantic

import repertory
from repertory.cli import options
from repertory.cli.command import Command
from repertory.core.errors import UsageError
from repertory.launch.registry import LAUNCHERS
from repertory.settings import fields, settings_file
from repertory.settings.run_settings import DEFAULT_KEY, RunSettings
from repertory.store.result import RunFailed


@click.command(
    "train",
    cls=Command,
    usage="AGENT ENV [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
)
@options.trust
@options.new_run
def train(agent: str, env: str, out: str | None, config: str | None, **settings: Any) -> None:
    """Train an agent."""
    repertory.train(agent=agent, env=env, out=out, config=config, **options.given(settings))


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
def resume(out: str, agent: str | None, env: str | None, config: str | None, **settings: Any) -> None:
    """Resume a run from its last checkpoint."""
    repertory.resume(out=out, agent=agent, env=env, config=config, **options.given(settings))


@click.command(
    "sweep",
    cls=Command,
    usage="AGENT [ENV] --seeds N [--vary KEY=A,B,...]... [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
    epilog="Run it again with the same --out to resume the unfinished runs.",
)
@click.argument("agent")
@click.argument("env", required=False)
@options.whole_number("--seeds", 1, "number of seeds for each setting, counting up from --seed", default=1)
@click.option(
    "--vary",
    metavar="KEY=A,B,...",
    multiple=True,
    help="a setting and its values, as in agent.learning-rate=1e-4,1e-3, env=A,B or env-kwargs.KEY=A,B; "
    "repeat it for a grid",
)
@options.whole_number(
    "--jobs", 1, "number of parallel runs; when compiled, a setting's seeds count as one", default=1
)
@click.option("--out", metavar="DIR", help="the folder for all run folders (default: a new one under runs/)")
@options.trust
@options.run_settings()
def sweep(
    agent: str,
    env: str | None,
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


@click.command(
    "tune",
    cls=Command,
    usage="AGENT ENV --trials N [--search KEY=LOW:HIGH[:log] | KEY=A,B,...]... [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
    epilog="Run it again with the same --out to resume the study.",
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
@options.whole_number("--jobs", 1, "number of parallel trials", default=1)
@click.option("--out", metavar="DIR", help="the folder for the study (default: a new one under runs/)")
@options.trust
@options.run_settings()
def tune(agent: str, env: str, search: Sequence[str], **settings: Any) -> None:
    """Search for an agent's best settings with Optuna, and write them to best.toml."""
    repertory.tune(agent, env, search=search, **options.given(settings))


@click.command("check", cls=Command, usage="AGENT [flags]", lists=options.AGENT_HELP, takes_agent_flags=True)
@click.argument("agent")
@options.whole_number("--seed", 0, "the seed of each task's run", default=0)
@options.whole_number(
    "--steps", 1, "steps on each task; raise it if the agent learns slowly (default: depends on the agent)"
)
def check(agent: str, **settings: Any) -> None:
    """Train an agent on tiny tasks with known answers, and report which checks it fails."""
    from repertory.workflows import check_agent

    if failed := check_agent.check(agent=agent, **options.given(settings)):
        raise RunFailed(f"The agent fails: {', '.join(failed)}. If it only learns slowly, raise --steps.")


@click.command(
    "serve",
    cls=Command,
    usage="AGENT ENV --port PORT [flags]",
    lists=options.AGENT_HELP | options.ENV_HELP,
    takes_agent_flags=True,
)
@options.trust
@options.new_run
def serve(agent: str, env: str, out: str | None, config: str | None, **settings: Any) -> None:
    """Train with a port open for actors to join. If --out already holds this run, resume it."""
    if settings["port"] is None and "port" not in settings_file.as_layer(config)[0]:
        raise UsageError("Give the port that actors will join, with --port.")
    from repertory.store import run_folder

    holds_this_run = out and run_folder.holds(Path(out).expanduser(), agent, env)
    start: Any = repertory.resume if holds_this_run else repertory.train
    start(agent=agent, env=env, out=out, config=config, **options.given(settings))


def _require_launchpad(command: str) -> None:
    launchpad = LAUNCHERS["launchpad"]
    if not launchpad.is_installed():
        raise UsageError(f"`{command}` {launchpad.requirement}.")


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
@click.option("--randomise", metavar="SPEC", help="the run's randomising function, if it has one")
@click.option(
    "--patience",
    metavar="SECONDS",
    default="900",
    callback=options.converted_to(pydantic.PositiveFloat | None, "a number above 0, or none"),
    help="how long to retry when the server does not answer; none sets no limit (default: 900)",
)
@click.option("--out", metavar="DIR", type=Path, help="keep the actors' logs in DIR/logs")
def join(**arguments: Any) -> None:
    """Run actors for a `repertory serve` on another host."""
    _require_launchpad("join")
    from repertory.launch.launchpad import joining

    overrides = {name: arguments.pop(name) for name in ("actors", "env_kwargs", "wrapper", "randomise")}
    joining.join(**arguments, **options.given(overrides))


@click.command("replay", cls=Command, usage="--port PORT [flags]")
@click.option("--port", "text", metavar="PORT", required=True, help="the port to listen on")
@click.option("--key", metavar="FILE", help=f"the key that other hosts need (default: {DEFAULT_KEY})")
def replay(text: str, key: str | None) -> None:
    """Run only the replay server, for a `repertory serve --replay-host`."""
    port = fields.override(RunSettings(), {"port": text}).port
    if port is None:
        raise UsageError("Give a port.")
    _require_launchpad("replay")
    from repertory.launch.launchpad import replay_host

    replay_host.serve(port, key)


@click.command("doctor", cls=Command, usage="")
def doctor() -> None:
    """List the launchers and devices that work on this machine, and how to install the others."""
    from repertory.workflows import doctor

    if not doctor.diagnose():
        raise RunFailed("JAX does not work here, so nothing can be trained.")
