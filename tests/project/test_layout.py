"""The folders say what belongs in them. `make lint` holds the order of their imports."""

import ast
import re
import typing

import harness
import pytest
import tomlkit

from repertory.launch.registry import LAUNCHERS
from repertory.settings.run_settings import RunSettings

PACKAGE = harness.ROOT / "repertory"
FOLDERS = sorted({file.parent.relative_to(PACKAGE) for file in PACKAGE.glob("*/*/**/*.py")})


def docstring(folder):
    return " ".join(ast.get_docstring(ast.parse((PACKAGE / folder / "__init__.py").read_text())).split())


@pytest.mark.parametrize("folder", FOLDERS, ids=str)
def test_a_folder_says_what_it_may_import_and_stays_small(folder):
    assert "may import" in docstring(folder)
    assert len(list((PACKAGE / folder).glob("[a-z]*.py"))) <= 15


def test_launchs_own_list_of_its_folders_is_in_the_order_that_is_enforced():
    contracts = tomlkit.parse((harness.ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    (layers,) = [each["layers"] for each in contracts if each.get("containers") == ["repertory.launch"]]
    assert re.findall(r"(?m)^    (\w+)", (PACKAGE / "launch/__init__.py").read_text()) == layers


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
