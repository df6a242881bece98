"""What a request says, and one model's prompt has no place for."""

from gateway.chat_model import ChatModel
from gateway.conversation import Conversation, Dialogue, Message
from gateway.preprocess.template import QUESTION

_NAME = "probename"
# The gateway sets these from each protocol's own fields, and fits them to the template.
_THINKING_VARIABLES = ("enable_thinking", "thinking", "reasoning_effort")
_MOST_VARIABLES = 100  # each is looked for in the template


def unshown(model: ChatModel, conversation: Conversation) -> set[str]:
    """Returns the names for `x-raygate-dropped`."""
    dialogue = conversation.input
    template = model.prompts.template
    if template is None or not isinstance(dialogue, Dialogue):
        return set()
    names = set()
    has_speakers = any(message.name and message.role != "tool" for message in dialogue.messages)
    if has_speakers and _NAME not in template.probe([Message("user", QUESTION, name=_NAME)]):
        names.add("messages[].name")
    if not template.thinking.has_effect:
        always_reasons = model.parsers and model.parsers.reasoning_markers
        if dialogue.template_kwargs.get("reasoning_effort"):
            names.add("reasoning_effort")
        elif dialogue.template_kwargs.get("enable_thinking") and not always_reasons:
            names.add("thinking")
    if template.source:  # a model that has a renderer in place of a template has none
        variables = [name for name in dialogue.template_kwargs if name not in _THINKING_VARIABLES]
        for name in variables[:_MOST_VARIABLES]:
            if name not in template.source:
                names.add(name if name == "verbosity" else f"chat_template_kwargs.{name}")
    constraint = conversation.constraint
    is_schema = constraint is not None and constraint.kind == "json_schema"
    if constraint and is_schema and not model.shows_schema and '"description":"' in constraint.value:
        names.add(f"{conversation.constraint_param}.description")
    return names
