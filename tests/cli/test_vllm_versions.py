"""What the commands say of the installed release of vLLM, and of a model that it lacks."""

import json
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from deployments.cli.doctor.gpu import check_version
from deployments.cli.models.checks import check_models
from deployments.cli.models.own_files import check_configs
from gateway.errors import ConfigError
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
    file = file_with(folder)
    with pytest.raises(ConfigError, match=r"does not have the architecture NextYearForCausalLM\. A newer release may"):
        check_configs(file, file.models)


def test_settings_are_checked_with_this_releases_code(folder):
    file = file_with(folder, engine={"max_model_len": "9k"})
    with pytest.raises(ConfigError, match=r"engine\.max_model_len"):
        check_configs(file, file.models)
