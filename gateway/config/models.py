"""This module defines and checks the settings of a local model."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from gateway.config.sources import Source, hub_options
from gateway.conversation import Task
from gateway.errors import ConfigError, at_model, at_setting
from gateway.validation import Section

INGRESS = "ingress"
PREFILL = ":prefill"  # after a model's name, the name of its prefill pool
INGRESS_ONLY = {"schema_in_prompt", "chat_template_kwargs", "token_input"}
_TEMPLATES = Path(__file__).parents[1] / "templates"
_SHIPPED_TEMPLATE = "raygate:"
_PARALLEL_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "data_parallel_size",
)

# With a difference in these, one engine could not use the other's cache, or would use a wrong one.
_SAME_IN_BOTH_POOLS = {
    "revision",
    "tokenizer",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "hf_overrides",
    "enable_lora",
    "attention_backend",
    "speculative_config",
}

# These engine arguments would break the gateway. Each has what to do instead.
_RESERVED_ENGINE_ARGS = {
    "model": "use the model's `source`",
    "served_model_name": "use the model's `name`, or an alias",
    "chat_template": "put it beside `source`",
    "tool_call_parser": "put `tool_parser` beside `source`",
    "enable_auto_tool_choice": "tools work without it, on any model that has a `tool_parser`",
    "skip_tokenizer_init": "the engine needs its tokenizer for end tokens and grammars",
}


def _check_name(name: str) -> str:
    # A folder's path is a name too, since a model with no name goes by its source.
    if not re.fullmatch(r"[A-Za-z0-9_./~][A-Za-z0-9_.:/@+~-]*", name):
        raise ValueError("it may have only letters, digits and _.:/@+~-")
    return name


Name = Annotated[str, Field(max_length=128), AfterValidator(_check_name)]


def _read_engine(given: dict[str, Any]) -> dict[str, Any]:
    engine = {key.lstrip("-").replace("-", "_"): value for key, value in given.items() if value is not None}
    for key, advice in _RESERVED_ENGINE_ARGS.items():
        if key in engine:
            raise ConfigError(f"it cannot be set here: {advice}", at_setting(key))

    # These size the deployment, before vLLM is there to read them.
    for key in engine.keys() & {"max_num_seqs", *_PARALLEL_SIZES}:
        if not str(engine[key]).isdecimal() or int(engine[key]) < 1:
            raise ConfigError("it should be a whole number above 0", at_setting(key))
        engine[key] = int(engine[key])

    share = engine.get("gpu_memory_utilization")
    if isinstance(share, int | float) and not 0 < share <= 1:
        raise ConfigError("it should be a share, above 0 and at most 1", at_setting("gpu_memory_utilization"))
    if engine.get("data_parallel_backend") == "ray":
        problem = "it cannot be `ray`: leave it out, and Serve places the ranks"
        raise ConfigError(problem, at_setting("data_parallel_backend"))
    return engine


class PrefillSpec(Section):
    """A prefill pool reads long prompts for its model's replicas. What it does not set is as in its model."""

    min_tokens: int = Field(512, ge=1)
    """A prompt goes to this pool if the decoding replica's cache lacks at least this many of its tokens."""
    gpus: float | None = Field(None, gt=0, le=1)
    """Each replica of the pool takes this share of one GPU. The default is the model's."""
    accelerator_type: str | None = None
    """The pool runs on this kind of GPU, which must use the same attention backend. The default is the model's."""
    engine: dict[str, Any] = {}
    """These engine arguments replace the model's. Those that decide what the cache holds, such as `dtype`, are
    refused here."""

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, given: dict[str, Any]) -> dict[str, Any]:
        engine = _read_engine(given)
        for key in engine:
            if key in _SAME_IN_BOTH_POOLS:
                problem = "it must be the same in both pools, so set it in the model's own `engine`"
                raise ConfigError(problem, at_setting(key))
        return engine


class ModelSpec(Section):
    """A local model runs on vLLM, in replicas of its own."""

    name: Name
    """Clients ask for the model by this name. It may have letters, digits and `_.:/@+~-`."""
    source: Source
    """The model is loaded from this hub id or folder. On a cluster, a folder must exist on the ingress's and the
    replicas' nodes."""
    task: Task = "generate"  # if it is not given, `with_task` finds the true one
    """The task decides which routes the model serves."""
    chat_template: str | None = None
    """This replaces the model's own template. Give the path of a Jinja file, a template's text, or the built-in
    `raygate:smollm2-tools`."""
    chat_template_kwargs: dict[str, Any] = {}
    """These are defaults for the template's variables. A request's own variables and thinking switches override
    them."""
    schema_in_prompt: bool = False
    """If true, the prompt shows the model a request's JSON schema."""
    token_input: bool = False
    """If true, an embedding or rerank model takes any token ids as its own."""
    tool_parser: str | None = Field(None, min_length=1)
    """This names the parser of tool calls, as vLLM does, or is `none`. By default the template decides."""
    reasoning_parser: str | None = Field(None, min_length=1)
    """This names the parser of reasoning in the same way."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """With `auto`, the model runs on a GPU if any running node has one. Set `gpu` if your GPU nodes scale up from
    zero."""
    gpus: float | None = Field(None, gt=0, le=1)
    """Each replica takes this share of one GPU. By default it takes a whole GPU for each of its workers."""
    accelerator_type: str | None = None
    """The model runs only on this kind of GPU. Use Ray's name for it, such as `H100`."""
    gpus_per_node: int | None = Field(None, ge=1)
    """A replica that needs more GPUs than this spans several nodes. The default is the largest running node's."""
    engine_timeout_s: float = Field(60, gt=0, le=86400)
    """An engine that answers nothing for this long counts as dead."""
    engine: dict[str, Any] = {}
    """These are vLLM's engine arguments, written with `_` or `-`."""
    prefill: PrefillSpec | None = None
    """This adds a second pool of replicas, which only reads long prompts."""

    # These two are set by `pinned_to`, and never by a config.
    _weights: str | None = None
    _configured_engine: dict[str, Any] | None = None

    @field_validator("name")
    @classmethod
    def _spare_ingress_name(cls, name: str) -> str:
        if name == INGRESS:
            raise ValueError("that is the name of the gateway's own deployment")
        return name

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, given: dict[str, Any]) -> dict[str, Any]:
        return _read_engine(given)

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        for pool in self.pools:
            if pool.device == "cpu" and (pool.gpus or pool.accelerator_type):
                raise ConfigError("`gpus` and `accelerator_type` cannot be used with `device: cpu`", about="gpus")
            if pool.gpus and pool.workers > 1:
                problem = "`gpus` is a share of one GPU, so it cannot be used with a parallel size above 1"
                raise ConfigError(problem, about="gpus")
        return self

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.task != "generate" and self.has_chat_settings:
            raise ConfigError(f"a template, parsers and LoRA cannot be used with `task: {self.task}`", about="task")
        return self

    @model_validator(mode="after")
    def _check_prefill(self) -> Self:
        if not self.prefill:
            return self
        if self.task != "generate":
            raise ConfigError(f"`prefill` cannot be used with `task: {self.task}`", about="prefill")
        if any(pool.engine.get("pipeline_parallel_size", 1) > 1 for pool in self.pools):
            raise ConfigError("`prefill` cannot be used with `pipeline_parallel_size` above 1", about="prefill")
        if any("kv_transfer_config" in pool.engine for pool in self.pools):
            raise ConfigError("`prefill` sets `engine.kv_transfer_config` itself: keep one of the two", about="prefill")
        # vLLM would put the connector that offloads in the place of the one that joins the pools.
        if any("kv_offloading_size" in pool.engine for pool in self.pools):
            raise ConfigError("`prefill` cannot be used with `engine.kv_offloading_size`", about="prefill")
        return self

    @model_validator(mode="after")
    def _check_reasoning_parser(self) -> Self:
        of_engine = self.engine.get("reasoning_parser", self.reasoning_parser)
        if self.reasoning_parser and of_engine != self.reasoning_parser:
            problem = "`reasoning_parser` and `engine.reasoning_parser` differ: keep only the first"
            raise ConfigError(problem, about="reasoning_parser")
        return self

    @property
    def has_chat_settings(self) -> bool:
        settings = [
            self.chat_template,
            self.chat_template_kwargs,
            self.schema_in_prompt,
            self.tool_parser,
            self.reasoning_parser,
        ]
        return any(settings) or bool(self.engine.get("enable_lora"))

    @property
    def prefiller(self) -> "Prefiller | None":
        if self.prefill is None:
            return None
        own = self.prefill.model_dump(include={"gpus", "accelerator_type"}, exclude_none=True)
        own |= {"name": self.name + PREFILL, "task": "generate", "engine": self.engine | self.prefill.engine}
        settings: dict[str, Any] = dict(self) | own | {"prefill": None}
        prefiller = Prefiller.model_construct(**settings)
        prefiller._weights = self._weights
        return prefiller

    def pinned_to(self, weights: str | None, revisions: dict[str, str]) -> Self:
        """Return the model with commits in place of the branches in its `engine`."""
        pinned = self.model_copy(update={"engine": self.engine | revisions})
        pinned._weights = weights
        pinned._configured_engine = self.engine
        return pinned

    def with_weights_of(self, other: "ModelSpec") -> Self:
        """Return the model with the commits of `other`. Both are pinned, and have the same `for_replicas`."""
        pinned = self.model_copy(update={"engine": other.engine})
        pinned._weights = other.weights
        return pinned

    @property
    def weights(self) -> str | None:
        """Return the commit, or the digest of the folder, of a model that is pinned."""
        return self._weights

    @property
    def pools(self) -> list["ModelSpec"]:
        """Return the settings of each of its deployments."""
        prefiller = self.prefiller
        if prefiller is None:
            return [self]
        return [self, prefiller]

    @property
    def for_replicas(self) -> dict[str, Any]:
        """Return the config's settings that a replica is started with. The others can change while it runs."""
        settings = self.model_dump(exclude=INGRESS_ONLY)
        if not self.prefill:
            del settings["prefill"]
        if self._configured_engine is not None:
            settings["engine"] = self._configured_engine
        return settings

    @property
    def checkpoint(self) -> str:
        """Return a digest that two versions of a model share if a prompt built for one can run on the other."""
        parts = (self.source, self.engine.get("revision"), self.tokenizer_source, self.tokenizer_revision, self.task)
        return hashlib.sha256(repr((parts, self._weights)).encode()).hexdigest()[:16]

    @property
    def tokenizer_source(self) -> str:
        return str(self.engine.get("tokenizer", self.source))

    @property
    def tokenizer_revision(self) -> str | None:
        revision: str | None = self.engine.get("tokenizer_revision", self.engine.get("revision"))
        return revision

    @property
    def hub_options(self) -> dict[str, Any]:
        """Return the `token` and `cache_dir` for every download of this model's files."""
        return hub_options(self.engine)

    @property
    def trusts_remote_code(self) -> bool:
        return self.engine.get("trust_remote_code") is True

    @property
    def ranks(self) -> int:
        """Return the number of data-parallel ranks in one replica."""
        return int(self.engine.get("data_parallel_size", 1))

    @property
    def workers(self) -> int:
        return math.prod(int(self.engine.get(size, 1)) for size in _PARALLEL_SIZES)


class Prefiller(ModelSpec):
    """A prefiller has the settings of a model's replicas that only read prompts."""

    @property
    def checkpoint(self) -> str:
        """Include every engine argument, so that no decoder takes a cache that was computed with other settings."""
        settings = json.dumps([super().checkpoint, self.engine], sort_keys=True, default=str)
        return hashlib.sha256(settings.encode()).hexdigest()[:16]


class AppArgs(Section):
    """A Serve file gives these `args` to the gateway's application."""

    models: list[ModelSpec] = []


def read_models(args: Any) -> list[ModelSpec]:
    return check_names(AppArgs.read(args, "args").models)


def check_names(models: list[ModelSpec]) -> list[ModelSpec]:
    names = [pool.name for model in models for pool in model.pools]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError("two models have the same name", at_model(name, "name"))
    return models


def is_template_file(chat_template: str) -> bool:
    return not (chat_template.startswith(_SHIPPED_TEMPLATE) or "{{" in chat_template or "{%" in chat_template)


def read_chat_template(model: ModelSpec) -> str | None:
    if model.chat_template is None:
        return None
    place = at_model(model.name, "chat_template")

    if model.chat_template.startswith(_SHIPPED_TEMPLATE):
        shipped = {_SHIPPED_TEMPLATE + file.stem: file for file in _TEMPLATES.iterdir()}
        if model.chat_template not in shipped:
            raise ConfigError(f"the built-in templates are {', '.join(shipped)}", place)
        return shipped[model.chat_template].read_text(encoding="utf-8")
    if not is_template_file(model.chat_template):
        return model.chat_template
    try:
        return Path(model.chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"it should be a file in UTF-8 ({error})", place) from None
