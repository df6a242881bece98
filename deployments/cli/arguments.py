"""This module lists the commands and their options. The parser and docs/reference/commands.md are made from it."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from textwrap import fill
from typing import Any

_HELP_WIDTH = 78


@dataclass(frozen=True)
class Option:
    """An option is one flag or positional argument of a command."""

    names: tuple[str, ...]
    description: str
    keywords: dict[str, Any] = field(default_factory=dict)  # for argparse
    is_exclusive: bool = False  # of the command's other options that are


@dataclass(frozen=True)
class Command:
    """A command runs the module of its name in `commands/`."""

    name: str
    usages: tuple[str, ...]  # each is what may follow the name
    summary: str
    details: str = ""
    options: tuple[Option, ...] = ()

    @property
    def usage_lines(self) -> list[str]:
        return [f"raygate {self.name} {usage}".rstrip() for usage in self.usages]


def _files(description: str, count: str | None = None) -> Option:
    return Option(("config",), description, {"metavar": "FILE", "type": Path, "nargs": count})


def _switch(*names: str, description: str, is_exclusive: bool = False) -> Option:
    return Option(names, description, {"action": "store_true"}, is_exclusive)


_YES = _switch("-y", "--yes", description="Answer the question with yes in advance.")
_WHOSE = (
    Option(("--key",), "Take only those of this key.", {"metavar": "KEY"}),
    Option(("--team",), "Take only those of this team.", {"metavar": "TEAM"}),
    Option(("--since",), "Start at an age such as 1d or 30m, a date or a time, in UTC.", {"metavar": "TIME"}),
    Option(("--until",), "End at such a time, and not now.", {"metavar": "TIME"}),
)
_WHOSE_USAGE = "[--key KEY] [--team TEAM] [--since TIME] [--until TIME]"
_OF_MODEL = Option(("--model",), "Take only those that this model has answered.", {"metavar": "MODEL"})
_SERVE_EXAMPLES = """The commonest flags are:

  --host 0.0.0.0 --port 8000     where to listen; by default only on 127.0.0.1
  --served-model-name NAME...    what clients ask for; by default MODEL
  --api-key KEY...               admit only callers that have one of these
  --max-model-len 32k -tp 2      and vLLM's other engine arguments"""

COMMANDS = (
    Command(
        "serve",
        ("MODEL [flags]", "FILE"),
        "Serve a model, or a config file.",
        "It starts Ray, unless RAY_ADDRESS names a cluster. SIGTERM lets open requests finish. "
        "Ctrl-C, or a second signal, ends them at once.",
        (
            Option(
                ("words",),
                "Give a hub id or a folder, followed by flags of `vllm serve`. "
                "For several models, upstreams or keys, give a config file instead.",
                {"metavar": "MODEL or FILE", "nargs": "+"},
            ),
        ),
    ),
    Command(
        "apply",
        ("FILE [--dry-run] [--yes]",),
        "Change the running gateway to match a config file.",
        "It asks first if the change removes a model or an upstream, opens the gateway, revokes every key, changes the "
        "store, or keeps less of usage, logs or captures. A change that fails is undone, but the keys that it revoked "
        "stay revoked.",
        (
            # It takes several, so that a second can be refused with the reason.
            _files("Give one file, which holds the whole config. Whatever it lacks is removed.", "+"),
            _switch("--dry-run", description="Check the file and print the plan, but change nothing."),
            _YES,
        ),
    ),
    Command(
        "rollback",
        ("[--yes]",),
        "Go back to the config that ran before the last change.",
        "It makes the same checks and asks the same question as `apply`. It never revives a revoked key.",
        (_YES,),
    ),
    Command("config", ("",), "Print the running config.", "Each secret is shown as `***`."),
    Command(
        "status",
        ("[--json]",),
        "Show the state of each model and upstream.",
        options=(_switch("--json", description="Print JSON, as `GET /admin/status` gives it."),),
    ),
    Command(
        "drain",
        ("NODE",),
        "Move a worker node's streams elsewhere, and return when it can be turned off.",
        "Its GPUs are free within 10 seconds. An ingress there first finishes its open requests. "
        "The node takes no more work until Ray is started there again.",
        (Option(("node",), "Give its address, its host name or Ray's id for it.", {"metavar": "NODE"}),),
    ),
    Command(
        "usage",
        ("[--by FIELDS] [--team TEAM] [--since TIME] [--until TIME] [--json | --csv]",),
        "Show the requests, tokens and cost of each key, team, model, user or day.",
        "It also shows what is left of each budget.",
        options=(
            Option(
                ("--by",),
                "Group by any of key, team, model, user and day. Leave it empty for one total.",
                {"metavar": "FIELDS", "default": "key,model"},
            ),
            Option(("--team",), "Count only this team.", {"metavar": "TEAM"}),
            Option(
                ("--since",),
                "Start at an age such as 7d or 12h, a date such as 2027-06-01, or a time, in UTC.",
                {"metavar": "TIME"},
            ),
            Option(("--until",), "End at such a time, and not now. A date includes that day.", {"metavar": "TIME"}),
            _switch("--json", description="Print JSON.", is_exclusive=True),
            _switch("--csv", description="Print CSV.", is_exclusive=True),
        ),
    ),
    Command(
        "request",
        (
            "ID [--json]",
            f"[--cache-misses] {_WHOSE_USAGE} [--model MODEL] [--outcome OUTCOME] [--slower-than SECONDS] "
            "[--first-token-slower-than SECONDS] [--cache-miss REASON] [--limit N] [--json]",
        ),
        "Show what became of a request, where its time went, and why it missed the cache.",
        "With no id, it lists the latest requests.",
        (
            Option(("id",), "Give the reply's header `x-request-id`.", {"metavar": "ID", "nargs": "?"}),
            _switch("--cache-misses", description="Rank the tokens that were read again, by key and reason."),
            *_WHOSE,
            _OF_MODEL,
            Option(
                ("--outcome",),
                "Take only ok, error, refused, rate_limited, overloaded or cancelled ones.",
                {"metavar": "OUTCOME"},
            ),
            Option(("--slower-than",), "Take only those that took longer.", {"metavar": "SECONDS"}),
            Option(("--first-token-slower-than",), "Take only those that waited longer.", {"metavar": "SECONDS"}),
            Option(("--cache-miss",), "Take only those that missed the cache for this reason.", {"metavar": "REASON"}),
            Option(("--limit",), "List this many, up to 1000.", {"metavar": "N", "default": "50"}),
            _switch("--json", description="Print JSON, as `/admin/requests` gives it."),
        ),
    ),
    Command(
        "captures",
        (f"{_WHOSE_USAGE} [--model MODEL] [--request ID] [--unfinished] [--only conversations|ids]",),
        "Print captured requests and replies as JSON Lines, the oldest first.",
        "A line has `messages` and `tools` in Chat's form, and for a local model `prompt_token_ids`, `token_ids` and "
        "`logprobs`.",
        (
            *_WHOSE,
            _OF_MODEL,
            Option(("--request",), "Take only the request with this id, however it ended.", {"metavar": "ID"}),
            _switch("--unfinished", description="Also take the replies that failed or were cancelled."),
            Option(
                ("--only",),
                "Print only `conversations`, for fine-tuning, or only `ids`, for reinforcement learning.",
                {"metavar": "FORM", "choices": ["conversations", "ids"]},
            ),
        ),
    ),
    Command(
        "replay",
        (f"--model NAME {_WHOSE_USAGE} [--captured-on MODEL] [--limit N] [--min-agreement SHARE] [--json]",),
        "Run captured requests on a model's spare capacity, and compare its replies with the captured ones.",
        "It runs that model's guards, and bills no key or team.",
        (
            Option(("--model",), "Try this model.", {"metavar": "NAME", "required": True}),
            *_WHOSE,
            Option(("--captured-on",), "Take only those that this model has answered.", {"metavar": "MODEL"}),
            Option(("--limit",), "Take the latest this many.", {"metavar": "N", "type": int, "default": 200}),
            Option(
                ("--min-agreement",),
                "Exit with 1 if the models agree on a smaller share of tokens, or the new one answers a smaller share "
                "of requests.",
                {"metavar": "SHARE", "type": float},
            ),
            _switch("--json", description="Print JSON."),
        ),
    ),
    Command(
        "check",
        ("FILE...",),
        "Validate a config file, and start nothing.",
        "It also checks each model's settings against its config.json, and its parsers against its chat template.",
        (_files("Check each of these files.", "+"),),
    ),
    Command(
        "render",
        ("FILE",),
        "Print the Ray Serve file for a config file.",
        "`serve run`, `serve deploy` and KubeRay take that form. A config that holds a secret is refused.",
        (_files("Render this file."),),
    ),
    Command(
        "models",
        ("FILE...",),
        "Download a config file's models.",
        "After that, a start needs no network.",
        (_files("Download the models of each of these files.", "+"),),
    ),
    Command(
        "doctor",
        ("[FILE...]",),
        "Check that this machine can start a model.",
        "It looks at vLLM's build, the driver, the cards, memory, disks, the port and the hub, and downloads nothing.",
        (_files("Check for the models of these files. With no file, check for a small model.", "*"),),
    ),
    Command(
        "key",
        ("NAME",),
        "Print a new API key and its line for the config.",
        "The key is shown only once, and works when you have applied that line.",
        (Option(("name",), "Name the key with letters, digits and `_.@+-`.", {"metavar": "NAME"}),),
    ),
    Command(
        "keys",
        (
            "create NAME [--team TEAM] [--models MODEL...] [--expires TIME] [--admin] [--private-cache] [--capture] "
            "[--requests-per-minute N] [--tokens-per-minute N] [--concurrent-requests N] [--budget BUDGET] [--json]",
            "list [--json]",
            "rotate NAME [--grace TIME] [--json]",
            "revoke NAME [--json]",
            "history [NAME] [--json]",
        ),
        "Manage the keys in the running gateway's store.",
        "A change reaches every ingress within two seconds, and `history` shows who made it. "
        "A secret is shown only once. After the first key, every caller needs one.",
        (
            Option(
                ("action",),
                "Give one of create, list, rotate, revoke and history.",
                {"metavar": "ACTION", "choices": ["create", "list", "rotate", "revoke", "history"]},
            ),
            Option(("name",), "Name the key with letters, digits and `_.@+-`.", {"metavar": "NAME", "nargs": "?"}),
            Option(("--team",), "Put the new key in this team of the config.", {"metavar": "TEAM"}),
            Option(("--models",), "Let it use only these models.", {"metavar": "MODEL", "nargs": "+"}),
            Option(
                ("--expires",), "End it after a date such as 2027-06-30, or in a time such as 90d.", {"metavar": "TIME"}
            ),
            _switch("--admin", description="Let it use the routes under `/admin/`."),
            _switch("--private-cache", description="Keep its prefix cache apart from its team's."),
            _switch("--capture", description="Store its prompts and replies."),
            Option(("--requests-per-minute",), "Limit its requests.", {"metavar": "N"}),
            Option(("--tokens-per-minute",), "Limit its tokens.", {"metavar": "N"}),
            Option(("--concurrent-requests",), "Limit its open requests.", {"metavar": "N"}),
            Option(("--budget",), "Give it a budget, as in `'{cost: 20, per: month}'`.", {"metavar": "BUDGET"}),
            Option(("--grace",), "Keep the old secret valid for a time such as 1h.", {"metavar": "TIME"}),
            _switch("--json", description="Print JSON. A new secret is its `key`."),
        ),
    ),
)


def read_arguments(words: list[str]) -> Namespace:
    """Return the parsed command line, or exit as argparse does."""
    asks_for_help = "-h" in words or "--help" in words
    if len(words) > 1 and words[0] == "serve" and not asks_for_help:
        return Namespace(command="serve", words=words[1:])  # its flags are for vLLM's parser
    return _parser().parse_args(words)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="raygate")
    parser.add_argument("--version", action="version", version=f"raygate {version('raygate')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in COMMANDS:
        subparser = subparsers.add_parser(
            command.name,
            help=command.summary,
            usage="\n       ".join(command.usage_lines),
            description=fill(f"{command.summary} {command.details}", _HELP_WIDTH),
            formatter_class=RawDescriptionHelpFormatter,
        )
        if command.name == "serve":
            subparser.epilog = _SERVE_EXAMPLES
        _add_options(subparser, command.options)
    return parser


def _add_options(parser: ArgumentParser, options: tuple[Option, ...]) -> None:
    exclusive_group = None
    for option in options:
        description = option.description
        if "default" in option.keywords:
            description += " The default is %(default)s."
        if option.is_exclusive:
            exclusive_group = exclusive_group or parser.add_mutually_exclusive_group()
            exclusive_group.add_argument(*option.names, help=description, **option.keywords)
        else:
            parser.add_argument(*option.names, help=description, **option.keywords)
