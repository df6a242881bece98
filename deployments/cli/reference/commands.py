"""This module writes docs/reference/commands.md from the tables of commands and of vLLM's flags."""

from deployments.cli.arguments import COMMANDS, Command, Option
from deployments.cli.config.flags import GATEWAY_FLAGS, MODEL_FLAGS, NEVER_REFUSED, NO_EFFECT, REFUSED, as_flag
from deployments.cli.reference.markdown import code_list, page, sentences, table
from gateway.errors import dotted

_INTRODUCTION = """\
The commands that work on a running gateway reach it through Ray, so they need no API key. They use the cluster at
`RAY_ADDRESS`, or else the last one that was started on this machine. A command that fails prints the cause and exits
with 1. `raygate --version` prints the version, and each command takes `--help`."""
_ABOUT_FLAGS = """\
`raygate serve MODEL` reads flags as `vllm serve` does, including short forms, dotted keys and `--config vllm.yaml`.
Engine arguments go into the model's `engine`. These flags stand for other [settings](settings.md):"""
_MORE_ABOUT_FLAGS = """\
Any further names after `--served-model-name` become aliases. `--api-key`, or the variable `VLLM_API_KEY`, makes admin
keys, each named after a hash of its secret."""


def commands_page() -> str:
    blocks = [_INTRODUCTION]
    for command in COMMANDS:
        blocks += command_blocks(command)
    return page("Commands", blocks + _flag_blocks())


def command_blocks(command: Command) -> list[str]:
    blocks = [
        f"## raygate {command.name}",
        "\n".join(["```text", *command.usage_lines, "```"]),
        sentences(f"{command.summary} {command.details}", f"the command {command.name}"),
    ]
    if command.options:
        blocks.append(table(["Option", "Meaning"], map(_option_row, command.options)))
    return blocks


def _option_row(option: Option) -> list[str]:
    placeholder = option.keywords.get("metavar")
    if not option.names[0].startswith("-"):
        spellings = [placeholder or option.names[0]]
    elif placeholder:
        spellings = [f"{name} {placeholder}" for name in option.names]
    else:
        spellings = list(option.names)

    meaning = sentences(option.description, f"the option {option.names[-1]}")
    if "default" in option.keywords:
        meaning += f" The default is `{option.keywords['default']}`."
    return [code_list(spellings), meaning]


def _flag_blocks() -> list[str]:
    settings = [[f"`{as_flag(flag)}`", f"The model's `{setting}`"] for flag, setting in MODEL_FLAGS.items()]
    settings += [[f"`{as_flag(flag)}`", f"`{dotted(steps)}`"] for flag, steps in GATEWAY_FLAGS.items()]
    return [
        "## Flags of vllm serve",
        _ABOUT_FLAGS,
        table(["Flag", "Setting"], settings),
        _MORE_ABOUT_FLAGS,
        "These flags are accepted, and change nothing:",
        _reasons(NO_EFFECT),
        "Any other flag of vLLM's own server is refused, unless it has its default value. These get a reason:",
        _reasons(REFUSED),
        f"Two engine arguments match those patterns, and are accepted: {code_list(map(as_flag, NEVER_REFUSED))}.",
    ]


def _reasons(flags_by_reason: dict[str, tuple[str, ...]]) -> str:
    rows = []
    for reason, flags in flags_by_reason.items():
        if not reason.startswith("raygate"):
            reason = reason[0].upper() + reason[1:]
        rows.append([code_list(map(as_flag, flags)), f"{reason}."])
    return table(["Flags", "Reason"], rows)
