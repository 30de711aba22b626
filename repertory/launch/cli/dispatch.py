"""The `repertory` command."""

import argparse
import atexit
import contextlib
import gc
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import repertory
from repertory.core.errors import UsageError, suggest
from repertory.launch.base import accelerators, compile_cache
from repertory.launch.cli import flags
from repertory.launch.cli.flags import Parser
from repertory.launch.records.result import RunFailed
from repertory.launch.settings import fields, overrides
from repertory.launch.settings.run_settings import RunSettings

_AGENT = "a built-in agent's name, file.py:factory or module:factory"
_ENV = "a Gymnasium id, module:Id or file.py:factory"


def _training(command: Any, words: Sequence[str], usage: str = "") -> dict[str, Any]:
    """The arguments of `repertory.train`."""
    prog = f"repertory {command.__name__[1:]}"
    parser = Parser(prog=prog, usage=f"%(prog)s AGENT ENV {usage}[flags]", description=command.__doc__)
    parser.add_argument("agent", metavar="AGENT", help=_AGENT)
    parser.add_argument("env", metavar="ENV", help=_ENV)
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs)")
    parser.add_argument("--config", metavar="FILE", help="a TOML settings file, which flags override")
    flags.add_settings(parser, RunSettings())
    return flags.parse_with_agent(parser, words)


def _train(words: Sequence[str]) -> None:
    """Train an agent."""
    repertory.train(**_training(_train, words))


def _serve(words: Sequence[str]) -> None:
    """Train with a port open for actors to join. If --out holds this run already, go on with it."""
    options = _training(_serve, words, "--port P ")
    if "port" not in options and "port" not in overrides.as_layer(options["config"])[0]:
        raise UsageError("Give the port that actors will join, with --port.")
    from repertory.launch.records import run_folder

    again = options["out"] and run_folder.holds(
        Path(options["out"]).expanduser(), options["agent"], options["env"]
    )
    (repertory.resume if again else repertory.train)(**options)


def _join(words: Sequence[str]) -> None:
    """Run actors for a `repertory serve` on another host."""
    parser = Parser(prog="repertory join", description=_join.__doc__)
    unset: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument(
        "--actors", metavar="N", type=flags.count(1), help="(default: one for each core)", **unset
    )
    parser.add_argument("--agent", help="the run's agent, if it is not built in")
    parser.add_argument("--env", help="the run's environment, if it is not one of Gymnasium's")
    parser.add_argument("--env-kwargs", metavar="JSON", help="in place of the run's", **unset)
    parser.add_argument(
        "--patience",
        metavar="SECONDS",
        type=flags.seconds,
        default=900.0,
        help="how long to wait for a server that does not answer; none waits for ever (default: 900)",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="keep the actors' logs in DIR/logs")
    options = flags.parse(parser, words)
    from repertory.launch.multihost import joining

    joining.join(**options)


def _replay(words: Sequence[str]) -> None:
    """Run replay alone, for a `repertory serve --replay-host`."""
    parser = Parser(prog="repertory replay", description=_replay.__doc__)
    parser.add_argument("--port", metavar="P", required=True)
    port = fields.override(RunSettings(), flags.parse(parser, words)).port
    from repertory.launch.launchers.registry import LAUNCHERS

    if port is None or not LAUNCHERS["launchpad"].is_installed():
        raise UsageError(
            "Give a port." if port is None else f"`replay` {LAUNCHERS['launchpad'].requirement}."
        )
    from repertory.launch.multihost import replay_host

    replay_host.serve(port)


def _resume(words: Sequence[str]) -> None:
    """Go on with a run from its last checkpoint."""
    parser = Parser(prog="repertory resume", usage="%(prog)s DIR [flags]", description=_resume.__doc__)
    parser.epilog = "Settings that are not given stay as in the run's config.toml. --agent.FIELD works too."
    parser.add_argument("out", metavar="DIR", help="a run folder")
    parser.add_argument("--agent", help="a custom agent's factory, if the run's cannot be found by name")
    parser.add_argument("--env", help=f"{_ENV}, if the run's cannot be found by name")
    parser.add_argument("--config", metavar="FILE", help="a TOML settings file, which flags override")
    flags.add_settings(parser, RunSettings(), defaults=False)
    # The agent is not known yet. Its settings are checked once it is.
    for name in {word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--agent.")}:
        parser.add_argument(name, dest=name[2:], nargs="?", const="true")
    repertory.resume(**flags.parse(parser, flags.spell_out_switches(words)))


def _choosing(parser: Parser) -> None:
    """The arguments that choose a saved policy."""
    parser.add_argument("out", metavar="DIR", type=Path, help="a run folder")
    parser.add_argument(
        "--best", action="store_true", help="take the policy that evaluated best, not the last"
    )
    parser.add_argument(
        "--agent", help="a custom agent's factory, if JAX can no longer read the saved function"
    )


def _playing(command: Any, episodes: int) -> Parser:
    """The flags of a command that plays a run's policy."""
    parser = Parser(prog=f"repertory {command.__name__[1:]}", description=command.__doc__)
    _choosing(parser)
    parser.add_argument(
        "--episodes", metavar="N", type=flags.count(1), default=episodes, help="(default: %(default)s)"
    )
    parser.add_argument("--seed", metavar="S", type=flags.count(0), default=0, help="(default: 0)")
    parser.add_argument("--sample", action="store_true", help="explore, where the default is to act greedily")
    parser.add_argument(
        "--max-steps", metavar="N", type=flags.count(1), help="cut episodes here (default: as the run)"
    )
    parser.add_argument("--env", help=f"{_ENV}, if the run's cannot be found by name")
    return parser


def _summary(scores: Mapping[str, Any]) -> str:
    capped = f" {scores['capped']} were cut short: see --max-steps." if scores["capped"] else ""
    return "Return {mean_return:.2f} +/- {std_return:.2f} over {episodes} episodes.".format(**scores) + capped


def _eval(words: Sequence[str]) -> None:
    """Score a run's policy."""
    parser = _playing(_eval, episodes=100)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--video", metavar="FILE", type=Path, help="film the first episode, as .gif or .mp4")
    options = flags.parse(parser, words)
    as_json, file = options.pop("json"), options.pop("video")
    from repertory.launch.policies import scoring, video

    with contextlib.redirect_stdout(sys.stderr):  # Whatever the environment prints must not spoil the JSON.
        scores = video.film(file, **options) if file else scoring.score(**options)
    print(json.dumps(scores) if as_json else _summary(scores))


def _record(words: Sequence[str]) -> None:
    """Write a policy's episodes to a dataset."""
    parser = _playing(_record, episodes=25)
    parser.add_argument(
        "--out", dest="file", metavar="FILE.npz", type=Path, required=True, help="the dataset"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    options = flags.parse(parser, words)
    from repertory.launch.policies import record_dataset

    scores = record_dataset.record(**options)
    print(f"Wrote {scores['steps']:,} steps to {options['file']}. {_summary(scores)}")


def _report(words: Sequence[str]) -> None:
    """Write a page on one run, or one that compares several."""
    parser = Parser(prog="repertory report", description=_report.__doc__)
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="run folders, ended or not")
    parser.add_argument(
        "--out",
        dest="file",
        metavar="FILE.html",
        type=Path,
        help="(default: report_page.html, in DIR if there is one)",
    )
    options = flags.parse(parser, words)
    from repertory.launch.report import report_page

    print(f"Wrote {report_page.write(**options)}")


def _export(words: Sequence[str]) -> None:
    """Write a run's greedy policy as one file that runs with JAX alone."""
    parser = Parser(prog="repertory export", description=_export.__doc__)
    _choosing(parser)
    parser.add_argument(
        "--out", dest="file", metavar="FILE", type=Path, required=True, help="the file to write"
    )
    options = flags.parse(parser, words)
    from repertory.launch.policies import exporting

    call = exporting.write(**options)
    print(f"Wrote {options['file']}. Load it with jax.export.deserialize, and then: {call}.")


def _check(words: Sequence[str]) -> None:
    """Train an agent on tiny tasks with known answers, and say which abilities it lacks."""
    parser = Parser(prog="repertory check", usage="%(prog)s AGENT [flags]", description=_check.__doc__)
    parser.add_argument("agent", metavar="AGENT", help=_AGENT)
    parser.add_argument("--seed", metavar="S", type=flags.count(0), default=0, help="(default: 0)")
    parser.add_argument(
        "--steps",
        metavar="N",
        type=flags.count(1),
        default=argparse.SUPPRESS,
        help="for each probe, if it learns slowly",
    )
    options = flags.parse_with_agent(parser, words)
    from repertory.launch.runs import checking

    if failed := checking.check(**options):
        raise RunFailed(f"The agent fails: {', '.join(failed)}. If it only learns slowly, raise --steps.")


def _doctor(words: Sequence[str]) -> None:
    """Say which launchers and devices work here, and how to get the rest."""
    flags.parse(Parser(prog="repertory doctor", description=_doctor.__doc__), words)
    from repertory.launch.runs import diagnosis

    if not diagnosis.diagnose():
        raise RunFailed("JAX does not work here, so nothing can be trained.")


_COMMANDS = {
    command.__name__[1:]: command
    for command in (
        _train,
        _resume,
        _eval,
        _record,
        _report,
        _export,
        _check,
        _serve,
        _join,
        _replay,
        _doctor,
    )
}


def _dispatch(words: Sequence[str]) -> None:
    if words and words[0] in _COMMANDS:
        # The doctor has to work where JAX cannot even be imported.
        with contextlib.nullcontext() if words[0] == "doctor" else accelerators.kept_away():
            return _COMMANDS[words[0]](words[1:])
    if words and not words[0].startswith("-"):
        raise UsageError(f"Unknown command {words[0]!r}. {suggest(words[0], _COMMANDS)}")
    parser = Parser(prog="repertory", description="Distributed actor-learner reinforcement learning on JAX.")
    parser.add_argument("--version", action="version", version=f"repertory {repertory.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    flags.parse(parser, words)


def main(words: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    if words is None:  # The process is ours, and JAX has not read its environment yet.
        os.environ.update(compile_cache.environment())
        # Importing and tracing make many lasting objects, which the collector would visit again and again.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
        # With these, a policy may act in this process.
        if sys.argv[1:2] in (["train"], ["resume"], ["eval"], ["record"], ["check"]):
            from repertory.launch.base import threads

            threads.call_directly()
    try:
        _dispatch(sys.argv[1:] if words is None else words)
    except (UsageError, RunFailed) as error:
        print(f"repertory: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
