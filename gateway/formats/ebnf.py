"""Rewrites the strings and character classes of a grammar that xgrammar has printed."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_BACKSLASHED = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "e": "\x1b"}
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_TERMINAL = re.compile(r'"((?:\\.|[^"\\])*)"|\[(\^?)((?:\\.|[^\]\\])*)\]')
_AS_THEY_ARE = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF)]  # in a JSON string


def in_json_string(grammar: str) -> str:
    return _TERMINAL.sub(_escaped, grammar)


def as_lark(grammar: str) -> str:
    """llguidance's converter keeps only escapes of the form `\\x22` whole, and its parser does not read those."""

    def plain(escape: re.Match[str]) -> str:
        character = _character(escape[0])
        return f"\\x{ord(character):02x}" if character.isascii() else character

    lark: str = gbnf_to_lark(re.sub(_CHARACTER.removesuffix("|."), plain, grammar))
    return lark.replace("\\x", "\\u00")


def _escaped(terminal: re.Match[str]) -> str:
    """A string or a class of characters, as it is written inside a JSON string."""
    text, is_negated, members = terminal.groups()
    if text is not None:
        return _literal("".join(_ESCAPES.get(each, each) for each in map(_character, re.findall(_CHARACTER, text))))
    pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members)
    ranges = sorted((ord(_character(first)), ord(_character(last or first))) for first, last in pairs)
    ranges = _complement(ranges) if is_negated else ranges
    kept = ((max(first, least), min(last, most)) for first, last in ranges for least, most in _AS_THEY_ARE)
    plain = "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in kept if first <= last)
    escapes = [_literal(each) for raw, each in _ESCAPES.items() if any(a <= ord(raw) <= b for a, b in ranges)]
    return f"({' | '.join([f'[{plain}]'] * bool(plain) + escapes)})"


def _character(written: str) -> str:
    return chr(int(written[2:], 16)) if len(written) > 2 else _BACKSLASHED.get(written[1:], written[-1])


def _literal(text: str) -> str:
    return '"' + "".join(each if each.isalnum() and each.isascii() else f"\\U{ord(each):08x}" for each in text) + '"'


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, start = [], 0
    for first, last in ranges:
        gaps.append((start, first - 1))
        start = max(start, last + 1)
    return [*gaps, (start, 0x10FFFF)]
