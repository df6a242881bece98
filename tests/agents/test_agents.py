"""`make agents`: the real command-line agents, set up as docs/agents.md says, through the whole gateway."""

import json
import os
import subprocess

import pytest

from tests.agents.agent_engine import DONE, TEXT
from tests.support.families import new_tokenizer, template
from tests.support.server import Server, serve_config


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    new_tokenizer(template("hermes", "qwen3")).save_pretrained(folder / "model")
    (folder / "model/config.json").write_text("{}")
    model = {"name": "chat", "source": str(folder / "model"), "engine": {"max_model_len": 32768}}
    # Heartbeats go out ahead of every reply.
    ingress = {"name": "ingress", "user_config": {"aliases": {"gpt-*": "chat", "gemini-*": "chat"}, "heartbeat_s": 0.1}}
    config = serve_config(
        import_path="tests.agents.agent_engine:build", args={"models": [model]}, deployments=[ingress]
    )
    server = Server(config, folder)
    try:
        yield server.wait_until_ready().url
    finally:
        server.interrupt()


def codex(url, home, prompt, model="chat", provider=None):
    provider = provider or [
        "model_provider=raygate",
        f"model_providers.raygate={{name='raygate',base_url='{url}/v1',env_key='RAYGATE_KEY'}}",
    ]
    settings = [*provider, "model_context_window=32768", "features.plugins=false", "analytics.enabled=false"]
    command = ["codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", *["-m", model] * bool(model)]
    environment = {"RAYGATE_KEY": "unused", "CODEX_API_KEY": "unused"}
    return [*command, *(word for each in settings for word in ("-c", each)), prompt], environment


def claude(url, home, prompt, *flags):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "32768",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096",
        "CLAUDE_CODE_MAX_RETRIES": "1",
    }
    return ["claude", "-p", prompt, *flags, "--model", "chat", "--allowedTools", "Write,Bash"], environment


def gemini(url, home, prompt, model="chat"):
    settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": False}}
    (home / ".gemini").mkdir()
    (home / ".gemini/settings.json").write_text(json.dumps(settings))
    environment = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "unused", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    return ["gemini", *["-m", model] * bool(model), "--approval-mode", "auto_edit", "-p", prompt], environment


AGENTS = {
    "codex": codex,
    "codex with free-text tools": lambda *given: codex(*given, model="gpt-5.5"),
    "codex with its default model's namespaces": lambda *given: codex(*given, model=None),
    "codex trying a websocket first": lambda *given: codex(*given, provider=[f"openai_base_url='{given[0]}/v1'"]),
    "claude": claude,
    "claude bare": lambda *given: claude(*given, "--bare"),
    "gemini": gemini,
    "gemini picking its own model": lambda *given: gemini(*given, model=None),
}


def run(agent, url, folder, prompt):
    for each in ("home", "work"):
        (folder / each).mkdir()
    command, environment = AGENTS[agent](url, folder / "home", prompt)
    environment |= {"HOME": str(folder / "home"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    return subprocess.run(
        command,
        cwd=folder / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize("agent", list(AGENTS))
def test_it_finishes_a_loop_that_writes_a_file(url, tmp_path, agent):
    file = tmp_path / "work/note.txt"
    result = run(agent, url, tmp_path, f"Write the file {file}")
    assert (result.returncode, DONE in result.stdout, file.exists()) == (0, True, True), result.stdout + result.stderr
    assert file.read_text().strip() == TEXT


@pytest.mark.parametrize(
    ("agent", "report"), [("codex", "The gateway failed"), ("claude", "Server error"), ("gemini", "The gateway failed")]
)
def test_it_reports_a_reply_that_breaks_off(url, tmp_path, agent, report):
    result = run(agent, url, tmp_path, "Break off")
    said = result.stdout + result.stderr
    assert (result.returncode != 0, report in said) == (True, True), said
