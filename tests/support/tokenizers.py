"""Small tokenizers of the kinds that real models use, trained on the spot."""

import json
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gateway import Preprocessor
from tests.support.tiny_model import SMOL

CORPUS = [
    "I like green tea a lot, and the weather is fine today.",
    "user assistant system tool <|turn|> </s> <s> hello world\nHi there {}[]\"':,.0123456789",
] * 20
# Like Llama's and Gemma's, it writes BOS itself and trims.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|turn|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)
SPECIALS = ["<unk>", "<s>", "</s>"]


def _wrap(backend, turn):
    backend.add_tokens([turn])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def _sentencepiece(turn, normalizer=None):
    trained = Tokenizer(models.BPE(unk_token="<unk>"))
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    plain = [line.replace("<|turn|> </s> <s>", "< | > /") for line in CORPUS]
    trained.train_from_iterator(plain, trainers.BpeTrainer(special_tokens=SPECIALS, show_progress=False))
    vocab = trained.get_vocab()
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIALS)
    backend.add_tokens([AddedToken("▁" * 16, normalized=False)])  # as Gemma has for indents
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return _wrap(backend, turn)


def _unigram():
    letters = sorted(set("".join(CORPUS).replace(" ", "▁")))
    pieces = [(piece, 0.0) for piece in SPECIALS] + [(piece, -5.0) for piece in [*letters, "▁hello", "▁tea"]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.add_special_tokens(SPECIALS)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return _wrap(backend, AddedToken("<|turn|>", special=True, normalized=False))


_BUILDERS = {
    "byte-level": lambda: AutoTokenizer.from_pretrained(SMOL),
    "sentencepiece": lambda: _sentencepiece(AddedToken("<|turn|>", special=True, normalized=False, rstrip=True)),
    "unmarked turns": lambda: _sentencepiece(AddedToken("<|turn|>", special=False, normalized=False)),
    "normalizing": lambda: _sentencepiece(AddedToken("<|turn|>", special=True, normalized=True), normalizers.NFKC()),
    "unigram": _unigram,
}
KINDS = list(_BUILDERS)


@cache
def tokenizer_of_kind(kind):
    return _BUILDERS[kind]()


@cache
def preprocessor_of(kind):
    return Preprocessor(tokenizer_of_kind(kind))
