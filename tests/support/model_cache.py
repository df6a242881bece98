"""With an empty cache, each vLLM engine would start one more process to inspect its model's class."""

from functools import cache
from unittest.mock import patch

_ARCHITECTURES = ["LlamaForCausalLM", "BertModel", "BertForSequenceClassification", "Idefics3ForConditionalGeneration"]


@cache
def fill_model_cache():
    from vllm.model_executor.models import registry

    with patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        for name in _ARCHITECTURES:
            registry.ModelRegistry.models[name].inspect_model_cls()
