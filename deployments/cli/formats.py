"""The part of `raygate check` that tests each model's parsers against its own chat template."""

import os

from huggingface_hub import constants

from deployments.cli.check import ServeFile
from deployments.cli.hub import look_up
from deployments.cli.repos import repos_of
from gateway.chat_model import ChatModel
from gateway.config.models import ModelSpec, read_chat_template
from gateway.conformance import Case, cases_of, fits_forced_grammar, reply_to
from gateway.errors import ConfigError, GatewayError
from gateway.loading import load_model


def check_formats(file: ServeFile) -> None:
    """It downloads only tokenizers and templates."""
    # The checking machine may have no GPU, and vLLM needs some platform.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR", TRANSFORMERS_VERBOSITY="error")
    for spec in file.models:
        if spec.task == "generate" and _is_within_reach(file, spec):
            try:
                _check(spec)
            except ConfigError as error:
                raise ConfigError(f"model '{spec.name}': {error}") from None


def _is_within_reach(file: ServeFile, spec: ModelSpec) -> bool:
    """The file may be meant for a cluster that has a folder, or a token, that this machine lacks."""
    try:
        origins = {look_up(repo).origin for repo in repos_of(file) if repo.model == spec and repo.kind != "lora"}
    except ConfigError as error:
        print(f"Note: the format of model '{spec.name}' was not checked. {error}")
        return False
    if "offline" in origins:  # or transformers would retry the hub for minutes
        constants.HF_HUB_OFFLINE = True
    return True


def _check(spec: ModelSpec) -> None:
    try:
        model = load_model(spec, read_chat_template(spec))
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        print(f"Note: the format of model '{spec.name}' was not checked, since its tokenizer did not load: {reason}")
        return
    if model.chat_refusal:
        raise ConfigError(model.chat_refusal)
    cases = cases_of(model)
    right = [case for case in cases if reply_to(model, case) == case.turn]
    if any(case.turn.calls for case in cases) and not any(case.turn.calls for case in right):
        raise ConfigError(model.warnings[0])
    if model.prompts.template is None:
        print(f"Model '{spec.name}' has no chat template, so it serves only completions.")
        return
    result = f"{len(right)} of {len(cases)} sample replies from its chat template are parsed correctly"
    print(f"Model '{spec.name}' has {model.format}. {result}.")
    for warning in [*model.warnings, *filter(None, [_forcing_problem(model, right)])]:
        print(f"Warning: model '{spec.name}': {warning}")


def _forcing_problem(model: ChatModel, cases: list[Case]) -> str | None:
    try:
        unfit = next((case for case in cases if not fits_forced_grammar(model, case)), None)
    except GatewayError as error:
        return error.message
    return (
        f"The grammar for a forced call rejects this call from its chat template: {unfit.written!r}" if unfit else None
    )
