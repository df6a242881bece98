"""This module makes a tokenizer and random models with no download, and checks replies against transformers."""

import itertools
import string

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from tests.support.server import ROOT

WINDOW = 4096
# A card computes in float16, and the reference in float32. Two likely tokens are usually much further apart than this.
TOLERANCE = 0.05
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.1,
}
# This is Granite 4's design. Qwen3.5's runs on a CPU only in bfloat16, which is too coarse to compare tokens.
HYBRID = {
    "kind": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 64,
    "mamba_chunk_size": 64,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
    "attention_multiplier": 0.125,
    "position_embedding_type": "nope",
}
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CLOSED_THOUGHT = (
    "{%- if add_generation_prompt and enable_thinking is defined and not enable_thinking -%}"
    "{{- '<think>\\n\\n</think>\\n\\n' -}}"
    "{%- elif add_generation_prompt -%}{{- '<think>\\n' -}}{%- endif -%}"
)


def _tokenizer():
    """Return a byte-level tokenizer whose other tokens are the pairs of letters."""
    pairs = list(itertools.product(string.ascii_letters, repeat=2))
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in pairs]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in _MARKERS])

    template = (ROOT / "gateway/templates/smollm2-tools.jinja").read_text() + _CLOSED_THOUGHT
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


class MadeUpModel:
    """This is a random model in a folder. When it is greedy it writes only letters, and never ends by itself."""

    def __init__(self, folder, seed=0, kind="llama", **changes):
        self.source = str(folder)
        self.tokenizer = _tokenizer()
        sizes = _SIZES | {"vocab_size": len(self.tokenizer)} | changes
        config = AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=self.tokenizer.eos_token_id, **sizes)
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
        for piece, id in self.tokenizer.get_vocab().items():
            if id < config.vocab_size and not (piece.isascii() and piece.isalpha()):
                model.lm_head.weight[id] = 0

        logging.disable_progress_bar()
        model.half().save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self._reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def logprobs(self, prompt, reply):
        """Return a row of all tokens' logprobs for each token of the reply."""
        logits = self._reference(torch.tensor([prompt + reply])).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(-1)

    def shortfall(self, prompt, reply):
        """Return how far the reply's worst token is below the likeliest one. It is 0 for a greedy reply."""
        rows = self.logprobs(prompt, reply)
        chosen = rows[range(len(reply)), reply]
        return float((rows.max(-1).values - chosen).max())

    def cosine_with(self, vector, text):
        """Compare a vector with the hidden state of the text's last token, which is what vLLM embeds by."""
        states = self._reference.model(torch.tensor([self.tokenizer.encode(text)])).last_hidden_state
        return float(torch.cosine_similarity(states[0, -1], torch.tensor(vector), dim=0))
