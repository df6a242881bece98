"""The models that are tested, and the parsers that each must get."""

from tests.support.outside import TEMPLATE_FILES
from tests.support.vocabularies import WANTS_REAL

GRANITE = "ibm-granite/granite-4.0-350m"
DEEPSEEK_MARKERS = "<｜User｜><｜Assistant｜>｜DSML｜</think><｜begin▁of▁sentence｜><｜end▁of▁sentence｜>"
# Their chats are written by raygate's own code. Each has its `model_type` as its name.
ENCODED_MARKERS = {
    "qwen4_moe": "<|im_start|><|im_end|></think><tool_call></tool_call><|vision_start|><|image_pad|><|vision_end|>",
    "kimi_k3": "<|open|><|close|><|sep|><|end_of_msg|>",
    "kimi_k31": "<|open|><|close|><|sep|><|end_of_msg|>",
}
# The real vocabulary has these, though the template does not write them.
UNWRITTEN_MARKERS = {"llama-3.2": "<|python_tag|>"}

PARSERS = {
    "granite": ("hermes", None),
    # vLLM's renderers
    "tekken-v3": ("mistral", None),
    "tekken-v15": ("mistral", "mistral"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": ("deepseek_v41", "deepseek_v41"),
    # ENCODED_MARKERS
    "qwen4_moe": ("qwen3_coder", "qwen3"),
    "kimi_k31": ("kimi_k3", "kimi_k3"),
    # TEMPLATE_FILES
    "deepseek-r1": ("deepseek_v3", "deepseek_r1"),
    "deepseek-r1-vllm": ("deepseek_v3", "deepseek_r1"),
    "deepseek-v3-vllm": ("deepseek_v3", None),
    "deepseek-v3.1-vllm": ("deepseek_v31", "deepseek_v3"),
    "devstral": ("mistral", None),
    "gemma-3": (None, None),
    "gemma-4": ("gemma4", "gemma4"),
    "glm-4.5": ("glm45", "glm45"),
    "glm-4.7": ("glm45", "glm45"),
    "glm-5.2": ("glm45", "glm45"),
    "gpt-oss": ("openai", "openai_gptoss"),
    "granite-3.3": ("granite", "template"),
    "granite-4.0": ("hermes", None),
    "kimi-k2": ("kimi_k2", None),
    "kimi-k2-thinking": ("kimi_k2", "kimi_k2"),
    "llama-3.1": ("llama3_json", None),
    "llama-3.2": ("llama3_json", None),
    "llama-4-vllm": ("llama4_pythonic", None),
    "minimax-m2": ("minimax_m2", "minimax_m2"),
    "ministral-3-reasoning": ("mistral", "mistral"),
    "mistral-nemo": ("mistral", None),
    "mistral-small-3.2": ("mistral", None),
    "nemotron-3-nano": ("qwen3_coder", "qwen3"),
    "nemotron-3-super": ("qwen3_coder", "qwen3"),
    "nemotron-nano-v2": ("nemotron_json", "template"),
    "qwen3": ("hermes", "qwen3"),
    "qwen3-coder": ("qwen3_coder", None),
    "qwen3-instruct-2507": ("hermes", None),
    "qwen3.5": ("qwen3_coder", "qwen3"),
    "qwen3.5-small": ("qwen3_coder", "qwen3"),
    "qwen3.6": ("qwen3_coder", "qwen3"),
}
if WANTS_REAL:
    PARSERS |= {"tekken-v7": ("mistral", None), "tekken-v11": ("mistral", None), "tekken-v13": ("mistral", "mistral")}
WITHOUT_TOOLS = ["deepseek-r1", "gemma-3"]  # their templates show none
# A template that is added to the folder is tested too.
NAMES = sorted({*PARSERS, *TEMPLATE_FILES})
