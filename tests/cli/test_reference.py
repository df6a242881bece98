"""The reference pages say what the code does, and leave nothing out."""

import pytest

from deployments.cli.arguments import COMMANDS, Command, Option
from deployments.cli.reference.__main__ import write_pages
from deployments.cli.reference.commands import command_blocks
from deployments.cli.reference.settings import section_blocks
from gateway.validation import Section
from tests.cli.calling import raygate
from tests.support.server import ROOT


@pytest.mark.parametrize("name", ["settings.md", "commands.md"])
def test_the_page_is_current(tmp_path, name):
    write_pages(tmp_path)
    assert (ROOT / "docs/reference" / name).read_text() == (tmp_path / name).read_text(), "run `make docs`"


class HalfDescribed(Section):
    """This has one setting with a description, and one without."""

    first: int = 1
    """This one is described."""
    second: int = 2


def test_a_setting_with_no_description_fails():
    with pytest.raises(ValueError, match=r"HalfDescribed\.second needs a description"):
        section_blocks("half", HalfDescribed)


def test_an_option_with_no_description_fails():
    command = Command("new", ("",), "Do something.", options=(Option(("--quietly",), ""),))
    with pytest.raises(ValueError, match="--quietly needs a description"):
        command_blocks(command)


def test_each_command_has_a_module_and_each_module_a_command():
    modules = {path.stem for path in (ROOT / "deployments/cli/commands").glob("[a-z]*.py")}
    assert modules == {command.name for command in COMMANDS}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_the_help_works_and_its_usage_line_names_every_flag(command):
    shown = raygate(command.name, "--help")
    assert shown.returncode == 0
    usage = shown.stdout.partition("\n\n")[0]
    for option in command.options:
        for word in option.keywords.get("choices") or [option.keywords.get("metavar", option.names[-1])]:
            assert word.split()[0] in usage
