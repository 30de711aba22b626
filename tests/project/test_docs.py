"""What the manual names exists, and its defaults are the code's. `test_docs_code.py` runs its code."""

import contextlib
import functools
import importlib
import io
import re
import runpy

import harness
import pytest

from repertory import cli
from repertory.cli import dispatch
from repertory.job import agent_lookup
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings

ROOT = harness.ROOT
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The benchmarks' scripts have flags and names of their own.
MANUAL = [page for page in PAGES if page.name != "benchmarks.md"]
COMMANDS = list(dispatch._COMMANDS)
OTHER_LIBRARIES = {"Stable-Baselines3", "CleanRL", "Acme"}
OTHER_TOOLS_FLAGS = {"--logdir", "--dport", "--end-to-end"}
OTHER_TOOLS_NAMES = {"pkg_resources", "xla_gpu_deterministic_ops"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def tables(text):
    """Every row of every table, as a dict from its column's heading to its cell."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
        cells = (re.split(r"(?<!\\)\|", line[1:-1]) for line in table.splitlines())
        header, _, *rows = ([cell.strip() for cell in row] for row in cells)
        yield from (dict(zip(header, row, strict=True)) for row in rows)


def about_repertory(page):
    """A page's text, without the columns that give other libraries' names."""
    text = page.read_text()
    cells = [cell for row in tables(text) for column, cell in row.items() if column not in OTHER_LIBRARIES]
    return "\n".join([re.sub(r"(?m)^\|.*\n", "", text), *cells])


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", text))


@functools.cache
def help_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return printed.getvalue()


def flags_in(text):
    return {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*(?:\.[\w-]+)?", text)}


def config_of(name):
    return importlib.import_module(agent_lookup.module_of(name)).Config()


def agent_fields():
    return {
        field for name in [*agent_lookup.AGENTS, *agent_lookup.ADD_ONS] for field in vars(config_of(name))
    }


@each([page for page in PAGES if "<!-- generated:" in page.read_text()])
def test_generated_parts_are_up_to_date(page):
    refreshed = runpy.run_path(str(ROOT / "scripts/docs_tables.py"))["refreshed"]
    assert page.read_text() == refreshed(page.read_text()), "Run `python scripts/docs_tables.py`."


@each(PAGES)
def test_every_link_has_its_file_and_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@each(PAGES)
def test_every_source_path_exists(page):
    folders = "repertory|core|launch|agents|tests|scripts|examples|benchmarks|docker|docs"
    for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*[\w/]", page.read_text()):
        assert "VERSION" in path or (ROOT / path).exists() or (ROOT / "repertory" / path).exists(), path


@each(MANUAL)
def test_every_command_and_flag_exists(page):
    text = about_repertory(page)
    assert set(re.findall(r"(?m)(?:^|`)repertory ([a-z]+)", text)) <= set(COMMANDS)
    # A page may define settings in its own code.
    settings = agent_fields() | set(re.findall(r"(\w+): Annotated", text)) | {"FIELD"}
    known = flags_in(" ".join([*map(help_of, COMMANDS), *(f"--agent.{name}" for name in settings)]))
    assert flags_in(text) - known - OTHER_TOOLS_FLAGS == set()


@each(MANUAL)
def test_every_setting_and_name_exists(page):
    text = about_repertory(page)
    named = [span for row in tables(page.read_text()) for span in code_spans(row.get("setting", ""))]
    named += [found[1] for span in code_spans(text) if (found := re.match(r"(\w+) = [\d\"tf]", span))]
    assert set(named) - agent_fields() - set(vars(RunSettings())) == set()
    # Any other name with an underscore must at least be a word of the source.
    words = {word for file in ROOT.glob("repertory/**/*.py") for word in re.findall(r"\w+", file.read_text())}
    words |= {file.stem for file in ROOT.glob("repertory/**/*.py")}
    names = {span for span in code_spans(text) if re.fullmatch(r"[a-z]+(_[a-z]+)+", span)}
    assert names - words - OTHER_TOOLS_NAMES == set()


def test_defaults_in_written_tables_are_the_codes():
    checked = set()
    for page in ("docs/reliability.md", "docs/deployment.md", "docs/data.md"):
        for row in tables((ROOT / page).read_text()):
            stated = row.get("default", "").strip("`").replace(",", "")
            if not re.fullmatch(r"[\w.]+", stated):
                continue
            [flag] = flags_in(next(iter(row.values())))
            name = flag[2:].replace("-", "_")
            if name == "patience":
                assert re.search(rf"default:\s+\(?{stated}\b", help_of("join"))
            elif name == "steps":
                assert stated in re.findall(r"\d+", help_of("train").replace(",", ""))
            else:
                assert fields.override(RunSettings(), {name: stated}) == RunSettings(), flag
            checked.add(name)
    assert {"checkpoint_every", "precision", "validation", "patience", "steps"} <= checked


def test_the_defaults_that_dqns_section_states_are_dqns():
    [paragraph] = re.findall(r"(?s)By default, DQN has.*?\n\n", (ROOT / "docs/agents.md").read_text())
    stated = dict(re.findall(r'`(\w+) = "?(\w+)', paragraph))
    assert stated and fields.override(config_of("dqn"), stated) == config_of("dqn")


def test_the_worked_out_defaults_that_the_manual_states_are_the_codes():
    def resolved(**settings):
        return harness.prepare("dqn", "CartPole-v1", **settings).job.run

    text = (ROOT / "docs/settings.md").read_text() + (ROOT / "docs/running.md").read_text()
    assert f"and otherwise {resolved().envs_per_actor}. `--envs`" in text
    assert f"Any other actor has {resolved(actors=2).envs_per_actor} environments," in text
    assert f"more than four share {8 * resolved(actors=8).envs_per_actor}," in text
    assert f"with at least {resolved(actors=64).envs_per_actor} each." in text
    assert f"at most {resolved(steps=10**7, stop_at_return=1).eval_every} with --stop-at-return" in text
