"""Small models of each kind that picks other kernels. They have a config and no weights."""

from pathlib import Path

from transformers import AutoConfig

_SIZES = {
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
_ATTENTION = {"num_key_value_heads": 8, "head_dim": 128}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
_LATENT = {"num_key_value_heads": 16, "n_routed_experts": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 512}
_GPT_OSS = {"num_local_experts": 8, "quantization_config": {"quant_method": "mxfp4"}, "num_key_value_heads": 8}

MODELS = {
    "dense": ("qwen3", "Qwen3ForCausalLM", _ATTENTION),
    "fp8": ("qwen3", "Qwen3ForCausalLM", _ATTENTION | _FP8),
    "moe": ("qwen3_moe", "Qwen3MoeForCausalLM", _ATTENTION | _EXPERTS),
    "fp8 moe": ("qwen3_moe", "Qwen3MoeForCausalLM", _ATTENTION | _EXPERTS | _FP8),
    "linear attention": ("qwen3_next", "Qwen3NextForCausalLM", _ATTENTION | _EXPERTS),
    "latent attention": ("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT | _FP8),
    "sparse attention": ("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT | {"index_topk": 2048}),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM", _GPT_OSS | {"max_position_embeddings": 131072}),
    "embedder": ("bert", "BertModel", {"max_position_embeddings": 512}),
    "reranker": ("bert", "BertForSequenceClassification", {"max_position_embeddings": 512, "num_labels": 1}),
}


def write_models(folder):
    """Their folders, by name."""
    for name, (kind, architecture, fields) in MODELS.items():
        AutoConfig.for_model(kind, architectures=[architecture], **_SIZES | fields).save_pretrained(Path(folder, name))
    return {name: str(Path(folder, name)) for name in MODELS}
