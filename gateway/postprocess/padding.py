"""This module tells the whitespace that pads a thought or a call from the whitespace of a reply's text."""


class Trimmer:
    """A trimmer holds back trailing whitespace, which may turn out to be only padding ahead of a marker."""

    def __init__(self, skips_leading_space: bool) -> None:
        self._skips_leading_space = skips_leading_space
        self.held = ""

    def push(self, text: str) -> str:
        body = text.rstrip()
        if not body:
            self.held += text
            return ""

        released = self.held + body
        self.held = text[len(body) :]
        if self._skips_leading_space:
            self._skips_leading_space = False
            return _without_padding(released)
        return released

    def rest(self) -> str:
        """Return the whitespace that ends the text. With no text before it, it is only padding."""
        if self._skips_leading_space:
            return ""
        return self.held

    def restart(self) -> None:
        """Drop the padding on both sides of this point."""
        self.held = ""
        self._skips_leading_space = True

    def begin_exact_text(self) -> None:
        """Drop the padding so far, and keep the whitespace that the next text begins with."""
        self.held = ""
        self._skips_leading_space = False


def indent_in(padding: str) -> str:
    """Return the part of the whitespace ahead of a text that belongs to its first line."""
    indent = padding.rpartition("\n")[2]
    if indent == " ":  # one space only parts words
        return ""
    return indent


def _without_padding(text: str) -> str:
    """Drop the whitespace ahead of a text, but keep the indent of a first line that follows a line break."""
    body = text.lstrip()
    padding = text.removesuffix(body)
    if "\n" in padding:
        return indent_in(padding) + body
    return body
