"""Validates a whole Serve file without starting anything."""

import os
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import (
    DeploymentSchema,
    HTTPOptionsSchema,
    RayActorOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from gateway.config.live import LiveConfig, read_live_config
from gateway.config.models import INGRESS, ModelSpec, read_chat_template, read_models
from gateway.config.sources import read_source
from gateway.errors import ConfigError
from gateway.formats.families import named_parsers
from gateway.preprocess.renderer import check_template_syntax
from gateway.validation import by_name, dotted, first_problem

_IMPORT_PATHS = ("deployments.app:build", "deployments.app.build")


@dataclass(frozen=True)
class ServeFile:
    path: Path
    schema: ServeDeploySchema
    app: ServeApplicationSchema  # raygate's own, among any others
    models: list[ModelSpec]

    @property
    def live(self) -> LiveConfig:
        ingress = [each for each in self.app.deployments if each.name == INGRESS]
        given = ingress[0].model_dump(exclude_unset=True).get("user_config") if ingress else None
        return read_live_config(given, self.models)

    @property
    def served_names(self) -> list[str]:
        return [*(model.name for model in self.models), *self.live.adapters, *self.live.upstreams]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would keep the last of two equal keys in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: '{key.value}' is set twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_file(path: Path) -> ServeFile:
    try:
        raw = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except yaml.MarkedYAMLError as error:
        # Its own text quotes the line, which may hold a token.
        marks = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
        said = [f"{what} at line {at.line + 1}, column {at.column + 1}" for what, at in marks if what and at]
        raise ConfigError("it is not valid YAML: " + ", ".join(said)) from None
    except yaml.YAMLError as error:
        raise ConfigError("it is not valid YAML: " + " ".join(str(error).split())) from None
    schema = _read_schema(raw)
    apps = [app for app in schema.applications if app.import_path in _IMPORT_PATHS or app.name == "raygate"]
    if len(apps) != 1:
        raise ConfigError(f"applications: exactly one must have `import_path: {_IMPORT_PATHS[0]}`")
    if not _is_importable(apps[0].import_path):
        raise ConfigError(f"import_path: '{apps[0].import_path}' cannot be imported. raygate's is {_IMPORT_PATHS[0]}")
    file = ServeFile(path, schema, apps[0], read_models(apps[0].args))
    _check_deployments(file)
    return file


def check_models(file: ServeFile) -> None:
    """The part that reads other files, and imports vLLM."""
    for model in file.models:
        template = read_chat_template(model)
        try:
            _check_source(model.source, "config.json", "params.json")
            _check_tokenizer(model)
            _check_engine(model)
            if template is not None:
                check_template_syntax(template)
        except ConfigError as error:
            raise ConfigError(f"model '{model.name}': {error}") from None
    for name, lora in file.live.adapters.items():
        try:
            if "://" in lora.source:
                raise ConfigError("source: a LoRA cannot be loaded from object storage")
            _check_source(lora.source, "adapter_config.json")
        except ConfigError as error:
            raise ConfigError(f"user_config.adapters.{name}.{error}") from None


def _is_importable(import_path: str) -> bool:
    try:
        return import_path in _IMPORT_PATHS or callable(pkgutil.resolve_name(import_path))
    except (ImportError, AttributeError, ValueError):
        return False


def _read_schema(raw: Any) -> ServeDeploySchema:
    try:
        schema = ServeDeploySchema.model_validate(raw)
    except ValidationError as error:
        path, problem = first_problem(error)
        match path:
            case ("applications", int(app), "deployments", int(index), *rest):
                where = by_name("deployment", raw["applications"][app]["deployments"][index], path, tuple(rest))
            case _:
                where = dotted(path) or "the file"
        raise ConfigError(f"{where}: {problem}") from None
    except (TypeError, AttributeError, KeyError) as error:  # Serve's validators assume the shape
        raise ConfigError(f"it does not have the shape of a Serve file ({error})") from None
    # Serve skips keys that it does not know, and so would skip a misspelt one.
    _refuse_unknown(raw, ServeDeploySchema, "")
    _refuse_unknown(raw.get("http_options") or (), HTTPOptionsSchema, "http_options.")
    for app in raw["applications"]:
        _refuse_unknown(app, ServeApplicationSchema, f"application '{app.get('name')}': ")
        for deployment in app.get("deployments", ()):
            where = f"deployment '{deployment['name']}': "
            _refuse_unknown(deployment, DeploymentSchema, where)
            _refuse_unknown(
                deployment.get("ray_actor_options") or (), RayActorOptionsSchema, f"{where}ray_actor_options."
            )
            _refuse_unknown(
                deployment.get("autoscaling_config") or (), AutoscalingConfig, f"{where}autoscaling_config."
            )
    if not 0 < schema.http_options.port < 1 << 16:
        raise ConfigError("http_options.port: it should be from 1 to 65535")
    return schema


def _refuse_unknown(keys: Iterable[Any], schema: type[BaseModel], where: str) -> None:
    for key in keys:
        if key not in schema.model_fields:
            raise ConfigError(f"{where}{key}: there is no such setting")


def _check_deployments(file: ServeFile) -> None:
    models = {model.name: model for model in file.models}
    for deployment in file.app.deployments:
        given = deployment.model_dump(exclude_unset=True)
        where = f"deployment '{deployment.name}'"
        if deployment.name == INGRESS:
            read_live_config(given.get("user_config"), file.models)
        elif deployment.name not in models:
            raise ConfigError(f"{where}: name: it should be one of {', '.join([INGRESS, *models])}")
        elif given.get("user_config") is not None:
            raise ConfigError(f"{where}: user_config: only the deployment '{INGRESS}' takes this setting")
        elif _drops_gpus(models[deployment.name], given.get("ray_actor_options")):
            raise ConfigError(
                f"{where}: ray_actor_options: it replaces all the options that raygate sets, so it needs num_gpus"
            )


def _drops_gpus(model: ModelSpec, actor_options: dict[str, Any] | None) -> bool:
    """One with several workers may span nodes, and then has its GPUs in bundles."""
    is_on_one_node = model.workers <= (model.gpus_per_node or 1)
    return model.device == "gpu" and is_on_one_node and actor_options is not None and not actor_options.get("num_gpus")


def _check_source(source: str, *configs: str) -> None:
    # On a cluster, a folder need only exist on the nodes.
    is_path = source.startswith(("/", ".")) or Path(source).exists()
    is_path = is_path or (source.count("/") > 1 and "://" not in source)  # no hub id has two
    if is_path and "RAY_ADDRESS" not in os.environ and not any(Path(source, name).is_file() for name in configs):
        raise ConfigError(f"source: there is no {configs[0]} in {source}")


def _check_tokenizer(model: ModelSpec) -> None:
    try:
        source = read_source(model.tokenizer_source)
    except ValueError as error:
        raise ConfigError(f"engine.tokenizer: {error}") from None
    if "://" in source:
        raise ConfigError(
            "engine.tokenizer: only weights can be loaded from object storage, so set this to a hub id or a folder"
        )


def _check_engine(model: ModelSpec) -> None:
    if find_spec("vllm") is None:
        raise ConfigError("vLLM is not installed: run `make install`, or install the extra `gpu` or `cpu`")
    # The checking machine may have no GPU, and vLLM's parser of arguments needs some platform.
    with patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR"):
        if model.engine:
            from deployments.engine.vllm_arguments import parse_settings

            parse_settings(model.engine)
        for setting, name in named_parsers(model).items():
            from gateway.formats.vllm_parsers import check_parser_name

            check_parser_name(setting, name)
