"""A schema's patterns, which are JavaScript's, in the syntax of the grammar backends."""

import re

from gateway.errors import UnusableSchema

ANY = r"[\s\S]"
_SPACE = r"\t-\r \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": _SPACE}
_CLASS = r"\[(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(rf"\\.|{_CLASS}|\(\?<?[=!]|.", re.DOTALL)
_CHARACTER = rf"(?:\\[^bB1-9]|{_CLASS}|[^\\\[\]()|*+?{{}}^$.])"
# Look-aheads at the start that validators' libraries write, each with a plain pattern that says the same.
_LOOK_AHEADS = [
    (r"\(\?!\^?\$\)", ANY),
    (rf"\(\?!({_CHARACTER})\)", "^([^{0}]|$)"),
    (rf"\(\?!\^?({_CHARACTER})\*\$\)", "[^{0}]"),
    (rf"\(\?!\.\*({_CHARACTER})\1\)", "^{0}?([^{0}]+{0})*[^{0}]*$"),
    (rf"\(\?=((?:\\.|{_CLASS}|[^()\\\[])*)\)", "^(?:{0})"),
]


def plain_patterns(pattern: str) -> list[str]:
    """A string matches `pattern` if it matches all of these. Like it, they may match anywhere in the string."""
    if pattern.startswith("^") and len(_alternatives(pattern)) == 1:
        for look_ahead, plain in _LOOK_AHEADS:
            if found := re.compile(look_ahead).match(pattern, 1):
                return [plain.format(*map(_translated, found.groups())), *plain_patterns("^" + pattern[found.end() :])]
    return [_translated(pattern)]


def for_whole_text(plain: str, other: str = ANY) -> str:
    """For a backend that has no anchors. `other` is a character that may come around the match."""

    def whole(tokens: list[str]) -> str:
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        inner = tokens[starts : len(tokens) - ends]
        if {"^", "$"} & {*inner}:
            raise UnusableSchema("a `pattern` with `^` or `$` inside a group cannot be enforced in this model's format")
        return f"{other}*" * (not starts) + "".join(inner) + f"{other}*" * (not ends)

    return "|".join(map(whole, _alternatives(re.sub(r"^\^\((.*)\|\$\)$", r"^\1|^$", plain))))


def _alternatives(pattern: str) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _translated(pattern: str) -> str:
    return _TOKEN.sub(lambda found: _token(found[0]), pattern)


def _token(token: str) -> str:
    if re.fullmatch(r"\(\?<?[=!]|\\[bBk1-9]", token):
        raise UnusableSchema(f"a `pattern` with `{token}` cannot be enforced")
    if token[0] == "[" and len(token) > 1:
        return ANY if token == "[^]" else "[" + re.sub(r"\\.|[\[&~]", lambda found: _in_class(found[0]), token[1:])
    if token[0] == "\\" and token[1:].lower() in _CLASSES:
        return f"[{'^' * token[1].isupper()}{_CLASSES[token[1].lower()]}]"
    return {".": r"[^\n\r\u2028\u2029]", r"\0": r"\x00", r"\<": "<", r"\>": ">"}.get(token, token)


def _in_class(token: str) -> str:
    if len(token) == 1:
        return "\\" + token  # in Rust these combine classes
    return {r"\b": r"\x08", r"\s": _SPACE}.get(token) or (token if token[1] in _CLASSES else _token(token))
