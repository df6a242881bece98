"""These tests keep the suite itself whole: every test is run by some target, and outside files can be had."""

import json
import shlex
import subprocess

import yaml

from tests.conftest import collect_ignore
from tests.gateway.families.models import PARSERS
from tests.support.download_outside import SOURCES, reply_in_cassette, stream_of_lines
from tests.support.server import MAKE, ROOT

ON_DEMAND = [ROOT / "tests" / folder for folder in collect_ignore]


def files_under(path):
    if path.is_file():
        return {path}
    return set(path.rglob("test_*.py"))


def files_of_command(words):
    named = [ROOT / word for word in words if word.startswith("tests")]
    ignored = [ROOT / word.removeprefix("--ignore=") for word in words if word.startswith("--ignore=")]
    ignored += [folder for folder in ON_DEMAND if not any(path.is_relative_to(folder) for path in named)]

    files = set()
    for path in named or [ROOT / "tests"]:
        files |= files_under(path)
    for path in ignored:
        files -= files_under(path)
    return files


def files_run_by(*targets):
    """Return a test file once for each pytest command of these targets that would run it."""
    command = [*MAKE, "--dry-run", "ARGS=", *targets]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    files = []
    for line in printed.splitlines():
        if "/pytest " in line:
            files += files_of_command(shlex.split(line))
    return files


def test_ci_runs_each_file_once_unless_its_folder_has_a_target_of_its_own():
    expected = files_under(ROOT / "tests")
    for folder in ON_DEMAND:
        expected -= files_under(folder)
    assert sorted(files_run_by("test", "test-more")) == sorted(expected)


def test_the_other_targets_run_all_that_ci_leaves_out():
    expected = set()
    for folder in ON_DEMAND:
        assert folder.is_dir()
        expected |= files_under(folder)
    assert set(files_run_by("test-slow", "test-cuda", "test-gpu", "test-hosts", "agents", "chaos", "soak")) == expected


def test_each_familys_template_has_a_source():
    names = {name for source in yaml.safe_load(SOURCES.read_text()) for name in source["files"]}
    without_file = ("granite", "tekken-", "deepseek_v", "qwen4", "kimi_k3")  # on the hub, or written by code
    for family in PARSERS:
        assert family.startswith(without_file) or f"templates/{family}.jinja" in names


def test_a_cassettes_reply_is_picked_by_its_number():
    replies = [{"parsed_body": {"text": "한"}}, {"body": {"string": "data: {}\n\n"}}]
    cassette = yaml.safe_dump({"interactions": [{"response": reply} for reply in replies]})
    assert json.loads(reply_in_cassette(cassette, 0)) == {"text": "한"}
    assert reply_in_cassette(cassette, 1) == b"data: {}\n\n"


def test_events_that_were_kept_one_to_a_line_become_one_stream():
    assert stream_of_lines(b'{"choices":[]}\n') == b'data: {"choices":[]}\n\ndata: [DONE]\n\n'
    two_replies = b'{"type":"response.completed"}\n{"type":"response.created"}'
    assert stream_of_lines(two_replies) == b'event: response.completed\ndata: {"type":"response.completed"}\n\n'
