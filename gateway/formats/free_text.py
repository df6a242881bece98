"""The grammar of a free-text tool's input, as the only argument of a call."""

import xgrammar

from gateway.conversation import FREE_TEXT_KEY, Json
from gateway.errors import UnusableSchema
from gateway.formats.ebnf import in_json_string
from gateway.formats.literals import GEMMA_QUOTE
from gateway.formats.tags import PADDING, regex, sequence
from gateway.formats.xml_arguments import XML_STYLES, xml_value


def free_text_arguments(syntax: str, definition: str, style: str) -> Json | None:
    """None for a style of arguments that cannot hold a grammar."""
    try:
        grammar = str((xgrammar.Grammar.from_regex if syntax == "regex" else xgrammar.Grammar.from_lark)(definition))
    except RuntimeError:
        raise UnusableSchema(f"its `format` is not a {syntax} grammar that can be enforced") from None
    bare = {"type": "grammar", "grammar": grammar}
    if xml := XML_STYLES.get(style):
        return sequence(PADDING, xml.before_name + FREE_TEXT_KEY, xml_value(xml.before_text, bare, xml), PADDING)
    if style == "gemma":
        return sequence(f"{{{FREE_TEXT_KEY}:{GEMMA_QUOTE}", bare, f"{GEMMA_QUOTE}}}")
    escaped = bare | {"grammar": in_json_string(grammar)}
    if style == "python":
        return sequence(f'{FREE_TEXT_KEY}="', escaped, '"')
    return sequence(f'{{"{FREE_TEXT_KEY}":', regex(' ?"'), escaped, '"}') if style == "json" else None
