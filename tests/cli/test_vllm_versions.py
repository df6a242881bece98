"""What the commands say of the installed release of vLLM, and of a model that it lacks."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from deployments.cli.config.flags import config_of
from deployments.cli.doctor.gpu import check_build, check_version
from deployments.cli.launch.announce import warn_of_vllm_ahead
from deployments.cli.models.checks import check_models
from deployments.cli.models.own_files import check_configs
from deployments.engine import driver
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError
from gateway.loading import load_model
from gateway.vllm_versions import NEWEST, OLDEST, TESTED, may_patch
from tests.support.releases import as_release
from tests.support.serve_files import write_file
from tests.support.server import ROOT
from tests.support.tiny_model import write_tiny_model


@pytest.fixture
def folder(tmp_path):
    return Path(write_tiny_model(tmp_path / "m"))


def file_with(folder, **settings):
    return write_file(folder.parent, {"models": [{"name": "a", "source": str(folder)} | settings]})


def test_the_installed_release_is_a_tested_one():
    assert may_patch()


def test_the_extra_allows_the_tested_releases_and_no_later_one():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (allowed,) = [Requirement(text).specifier for text in extras["gpu"]]
    assert list(allowed.filter(["0.31.0", *TESTED, f"{NEWEST}.post1", "0.99.0"])) == list(TESTED)


def test_on_a_cpu_make_takes_the_release_that_the_build_has_as_the_default():
    def commands(*variables):
        make = ["make", "--dry-run", "--always-make", "install", "DEVICE=cpu", *variables]
        return subprocess.check_output(make, cwd=ROOT, text=True)

    assert commands(f"VLLM={OLDEST}") == commands("VLLM=")
    assert commands(f"VLLM={NEWEST}") != commands("VLLM=")


def test_without_an_extra_nothing_asks_for_vllm_or_torch():
    texts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    waiting = [Requirement(text) for text in texts]
    seen = set()
    while waiting:
        requirement = waiting.pop()
        for extra in {"", *requirement.extras}:
            if (requirement.name, extra) in seen:
                continue
            seen.add((requirement.name, extra))
            for found in metadata.distributions(name=requirement.name):
                needs = map(Requirement, found.requires or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]

    names = {name for name, _ in seen}
    assert "grpcio" in names  # which only Ray's extra asks for
    assert names.isdisjoint({"vllm", "torch", "triton"})


@pytest.mark.parametrize(("build", "is_refused"), [("", True), ("+cu129", False)])
def test_a_build_for_cuda_12_needs_no_newer_driver(tmp_path, monkeypatch, build, is_refused):
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 9))
    with as_release(OLDEST + build, tmp_path):
        monkeypatch.setattr("sys.path", [str(tmp_path)])
        assert bool(driver.old_driver_message()) == is_refused


def test_vllms_own_cpu_build_is_not_taken_for_its_gpu_build(tmp_path, monkeypatch):
    with as_release(f"{NEWEST}+cpu", tmp_path):
        monkeypatch.setattr("sys.path", [str(tmp_path)])
        assert "the CPU build" in check_build([]).text


@pytest.mark.parametrize(
    ("version", "levels"),
    [
        (OLDEST, []),
        (f"{NEWEST}+cu129", []),
        ("0.32.1", ["warning"]),
        ("0.99.0rc1.dev5+g1234567", ["warning"]),
        ("0.31.0", ["problem"]),
    ],
)
def test_only_a_tested_release_is_patched_and_the_doctor_says_so(tmp_path, version, levels):
    with as_release(version, tmp_path):
        assert [finding.level for finding in check_version()] == levels
        assert may_patch() == (not levels)


def test_an_untested_release_takes_a_model_and_refuses_a_prefill_pool(tmp_path, folder):
    with as_release("0.99.0", tmp_path):
        check_models(file_with(folder))
        with pytest.raises(ConfigError, match=r"prefill: a prefill pool needs a patch .* not on 0\.99\.0"):
            check_models(file_with(folder, prefill={}))


USES_OF_VLLM = {
    "flags": lambda folder: config_of([str(folder), "--swap-spice", "1"]),
    "settings": lambda folder: check_models(file_with(folder, engine={"kv_cache_metrics": True})),
    "a parser's name": lambda folder: check_models(file_with(folder, tool_parser="pythonic")),
    "parsers": lambda folder: load_model(ModelSpec(name="a", source=str(folder), tool_parser="pythonic"), None),
}


@pytest.mark.parametrize("use", USES_OF_VLLM)
def test_an_untested_release_that_has_moved_a_module_is_refused_by_name(tmp_path, folder, monkeypatch, use):
    for ours in ("gateway.formats.vllm_parsers", "deployments.engine.vllm_arguments", "deployments.engine.vllm_flags"):
        monkeypatch.delitem(sys.modules, ours, raising=False)
    for moved in ("vllm.parser.parser_manager", "vllm.utils.argparse_utils"):
        monkeypatch.setitem(sys.modules, moved, None)

    with pytest.raises(ImportError):  # On a tested release this is a broken install, and its traceback helps.
        USES_OF_VLLM[use](folder)
    with as_release("0.99.0", tmp_path), pytest.raises(ConfigError, match=r"of vLLM 0\.99\.0, .* vllm\.(parser|utils)"):
        USES_OF_VLLM[use](folder)


def test_a_release_that_is_too_old_is_refused(tmp_path, folder):
    with as_release("0.31.0", tmp_path), pytest.raises(ConfigError, match=f"needs {OLDEST} or newer"):
        check_models(file_with(folder))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama"},
        {"model_type": "of_next_year"},
        {"model_type": "of_next_year", "auto_map": {"AutoConfig": "configuration.NextYearConfig"}},
    ],
)
def test_a_model_that_vllm_lacks_is_named_from_its_config_alone(folder, config):
    usual = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(usual | config | {"architectures": ["NextYearForCausalLM"]}))
    file = file_with(folder, engine={"model_impl": "vllm"})  # or vLLM would run a Llama through transformers
    with pytest.raises(ConfigError, match=r"does not have the architecture NextYearForCausalLM\. A newer release may"):
        check_configs(file, file.models)


def test_mistral_large_4_is_not_taken_for_large_3(folder, monkeypatch):
    from vllm import ModelRegistry

    monkeypatch.delitem(ModelRegistry.models, "MistralLarge4ForCausalLM", raising=False)
    (folder / "params.json").write_text('{"dsa": {"index_topk": 8}}')
    file = file_with(folder)
    with pytest.raises(ConfigError, match="does not have the architecture MistralLarge4ForCausalLM"):
        check_configs(file, file.models)


def test_settings_are_checked_with_this_releases_code(folder):
    file = file_with(folder, engine={"max_model_len": "9k"})
    with pytest.raises(ConfigError, match=r"engine\.max_model_len"):
        check_configs(file, file.models)


@pytest.mark.parametrize(("replicas", "is_warned"), [([0, 0], True), ([0, 1], False), ([], False)])
def test_a_start_warns_of_an_untested_release_if_no_replica_has(tmp_path, capsys, replicas, is_warned):
    with as_release("0.99.0", tmp_path):
        warn_of_vllm_ahead({"models": [{"replicas": count} for count in replicas]})
    assert ("vLLM 0.99.0 is not a release" in capsys.readouterr().out) == is_warned
