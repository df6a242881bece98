"""Constraints as xgrammar runs them in the engine."""

from functools import lru_cache

import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from gateway.formats.tags import schema_as_tag
from tests.support.vocabularies import WANTS_REAL


@lru_cache(maxsize=2)
def _compiler(tokenizer):
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    return xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)


def grammar_of(constraint):
    return xgrammar.Grammar.from_structural_tag(schema_as_tag(constraint).value)


def matcher_of(constraint, tokenizer):
    return xgrammar.GrammarMatcher(_compiler(tokenizer).compile_grammar(grammar_of(constraint)))


def accepts(constraint, text, tokenizer=None):
    """A real vocabulary is worth the time that it takes to compile for its tokens."""
    if not (tokenizer and WANTS_REAL):
        return _is_grammar_accept_string(grammar_of(constraint), text)
    matcher = matcher_of(constraint, tokenizer)
    return all(map(matcher.accept_token, [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]))
