"""This module reads an answer that stands in an element of its own, with the calls behind it, as Kimi K3 writes it."""

from gateway.formats.reasoning import Channel
from gateway.postprocess.parsed import Parsed, Parser
from gateway.postprocess.stops import partial_match_start


class ChannelParser:
    """This parser passes on the text inside the element. Of what follows the element, only calls count."""

    def __init__(self, channel: Channel, call_parser: Parser | None) -> None:
        self._channel = channel
        self._call_parser = call_parser
        self._held = ""  # text that may be the start of a marker
        self._has_begun = False
        self._has_ended = False

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        answer = ""
        if not self._has_ended:
            answer, text = self._split(self._held + text, is_last)
        if not self._has_ended or self._call_parser is None:
            return Parsed(text=answer)

        parsed = self._call_parser.feed(text, [], is_last)
        parsed.text = answer
        return parsed

    def _split(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return what is sure to be the answer's text, and what follows the answer."""
        opening = self._channel.opening
        if not self._has_begun:
            if opening.startswith(text):
                self._held = text
                return "", ""
            self._has_begun = True
            text = text.removeprefix(opening)

        # Under a grammar, a model may go on to its calls without closing the element.
        ends = (self._channel.closing, self._channel.calls_opening)
        places = [text.index(end) for end in ends if end in text]
        if places:
            self._has_ended = True
            return text[: min(places)], text[min(places) :].removeprefix(self._channel.closing)

        cut = len(text)
        if not is_last:
            cut = min(partial_match_start(text, end) for end in ends)
        self._held = text[cut:]
        return text[:cut], ""
