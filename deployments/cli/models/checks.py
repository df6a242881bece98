"""This module checks the settings of a config's models against local files and against vLLM's parser."""

from pathlib import Path
from typing import Any

from deployments.cli.config.plain_settings import are_plain
from deployments.cli.config.serve_file import ServeFile
from deployments.cli.variables import is_local_cluster
from deployments.cli.vllm_import import importing_vllm
from deployments.engine.nixl import check_nixl
from gateway.config.models import ModelSpec, read_chat_template
from gateway.config.sources import read_source
from gateway.config.weights import LORA_FILES, MODEL_FILES
from gateway.errors import NOWHERE, ConfigError, Place, at_model, at_setting
from gateway.formats.families import named_parsers
from gateway.formats.reading.syntaxes import SYNTAXES
from gateway.preprocess.renderer import check_template_syntax
from gateway.vllm_versions import check_not_too_old


def check_models(file: ServeFile, models: list[ModelSpec] | None = None) -> None:
    """Check the given models, by default all of the file's, and then its LoRAs."""
    if models is None:
        models = file.models
    for model in models:
        try:
            _check_model(model)
        except ConfigError as error:
            raise error.within(at_model(model.name)) from None

    for name, lora in file.live.adapters.items():
        place = at_setting("user_config", "adapters", name, "source")
        if "://" in lora.source:
            raise ConfigError("a LoRA cannot be loaded from object storage", place)
        _check_folder(lora.source, LORA_FILES, place)


def _check_model(model: ModelSpec) -> None:
    template = read_chat_template(model)
    _check_folder(model.source, MODEL_FILES, at_setting("source"))
    _check_tokenizer(model)
    _check_engine(model)
    if template is not None:
        check_template_syntax(template)


def _check_folder(source: str, config_names: tuple[str, ...], place: Place) -> None:
    if not is_local_cluster() or not _is_path(source):  # on a cluster, a folder need only exist on the nodes
        return
    if not any(Path(source, name).is_file() for name in config_names):
        raise ConfigError(f"there is no {config_names[0]} in {source}", place)


def _is_path(source: str) -> bool:
    if source.startswith(("/", ".")) or Path(source).exists():
        return True
    return source.count("/") > 1 and "://" not in source  # no hub id has two slashes


def _check_tokenizer(model: ModelSpec) -> None:
    place = at_setting("engine", "tokenizer")
    try:
        source = read_source(model.tokenizer_source)
    except ValueError as error:
        raise ConfigError(str(error), place) from None
    if "://" in source:
        raise ConfigError("only weights can be loaded from object storage, so set this to a hub id or a folder", place)


def _check_engine(model: ModelSpec) -> None:
    with importing_vllm():
        check_not_too_old()
        _check_arguments(model.engine, NOWHERE)
        if model.prefill:
            check_nixl()
            _check_arguments(model.prefill.engine, at_setting("prefill"))
        for setting, name in named_parsers(model).items():
            if setting == "tool_parser" and name in SYNTAXES:
                continue
            from gateway.formats.vllm_parsers import check_parser_name

            check_parser_name(setting, name)


def _check_arguments(engine: dict[str, Any], pool: Place) -> None:
    if are_plain(engine):
        return
    from deployments.engine.vllm_arguments import parse_settings

    try:
        parse_settings(engine)
    except ConfigError as error:
        raise error.within(pool) from None
