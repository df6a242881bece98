"""A one-layer random Llama with SmolLM2's tokenizer: real vLLM makes thousands of tokens a second from it."""

from pathlib import Path

from tests.support.model_cache import fill_model_cache

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}


def write_tiny_model(folder, tokenizer=None, weights_seed=0, window=8192, **generation_config):
    import torch
    from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM
    from transformers.utils import logging

    fill_model_cache()
    logging.disable_progress_bar()
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(SMOL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=window,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.2,
    )
    torch.manual_seed(weights_seed)
    model = LlamaForCausalLM(config)
    model.generation_config = GenerationConfig(**{"eos_token_id": tokenizer.eos_token_id, **generation_config})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder))


def write_tiny_lora(folder, base, seed=0):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)
