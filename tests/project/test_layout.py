"""The folders say what belongs in them. `make lint` holds the order of their imports."""

import re
import typing

import harness
import tomlkit

from repertory.launch.registry import LAUNCHERS
from repertory.settings.run_settings import RunSettings

PACKAGE = harness.ROOT / "repertory"


def test_the_manual_lists_the_folders_in_the_order_that_is_enforced():
    settings = tomlkit.parse((harness.ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    listed = re.findall(r"(?m)^\| `(\w+)/` \|", (harness.ROOT / "docs/architecture.md").read_text())
    assert listed == [layer for layer in layers if (PACKAGE / layer).is_dir()]


def test_each_folder_of_tests_mirrors_one_of_the_package():
    tests = harness.ROOT / "tests"
    folders = {file.parent.relative_to(tests).as_posix() for file in tests.rglob("test_*.py")}
    assert {each for each in folders if not (PACKAGE / each / "__init__.py").exists()} == {
        "project",
        "release",
    }


def test_the_launcher_setting_offers_every_launcher():
    choices, _ = typing.get_args(typing.get_type_hints(RunSettings)["launcher"])
    assert set(typing.get_args(choices)) == set(LAUNCHERS)
