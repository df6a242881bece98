"""This module finds which tokens of a parsed reply have made its text, so that only those show their logprobs."""

from gateway.events import Logprob
from gateway.postprocess.parsed import Parsed, Parser

# Each character has the logprobs of the tokens that spell it. A token's characters share one list, which is emptied
# when the first of them goes out.
_Spelling = list[Logprob]


class TextLogprobs:
    """This stands between a splitter and its parser, only in a reply that has logprobs.

    A parser holds output back, and does not say where its text came from. So the text is looked up in what it was fed.
    """

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._unfinished_character: _Spelling = []

        # This is the output since the parser's last text. A hidden token's characters have None.
        self._fed: list[str] = []
        self._fed_spellings: list[_Spelling | None] = []
        self._is_in_text = False

        # This is the parser's text that has not gone out. Some of it may turn out to be padding.
        self._text = ""
        self._text_spellings: list[_Spelling] = []

    def add(self, logprob: Logprob, piece: str, is_hidden: bool) -> None:
        """Take a token, before the parser is fed its `piece`."""
        if is_hidden:
            self._fed_spellings += [None] * len(piece)
            return
        self._unfinished_character.append(logprob)
        if piece:
            self._fed_spellings += [self._unfinished_character] * len(piece)
            self._unfinished_character = []

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        self._fed.append(text)
        parsed = self._parser.feed(text, token_ids, is_last)
        if parsed.reasoning:
            self._is_in_text = False
        if parsed.text:
            self._take_text(parsed.text)
            self._is_in_text = True
        if parsed.calls:
            self._is_in_text = False
        return parsed

    def release(self, text: str) -> list[Logprob]:
        """Return the logprobs for the next text that goes out. Those of any padding ahead of it are dropped."""
        logprobs: list[Logprob] = []
        end = 0
        for character in text:
            place = self._text.find(character, end)
            if place < 0:
                continue
            end = place + 1
            spelling = self._text_spellings[place]
            logprobs += spelling
            spelling.clear()

        self._text = self._text[end:]
        del self._text_spellings[:end]
        return logprobs

    def _take_text(self, text: str) -> None:
        fed = "".join(self._fed)
        places = self._places_of(text, fed)
        for character, place in zip(text, places, strict=True):
            spelling: _Spelling | None = []
            if place >= 0:
                spelling = self._fed_spellings[place]
            if spelling is not None:
                self._text += character
                self._text_spellings.append(spelling)

        end = max(places) + 1
        self._fed = [fed[end:]]
        del self._fed_spellings[:end]

    def _places_of(self, text: str, fed: str) -> list[int]:
        """Return where each character of the parser's `text` is in `fed`, or -1 for one that is not there."""
        if self._is_in_text and fed.startswith(text):
            return list(range(len(text)))

        # The thought or the call ahead of the text may have the same words, so the last match counts.
        start = fed.rfind(text)
        if start >= 0:
            return list(range(start, start + len(text)))

        # The parser has taken a marker or a call out of the middle.
        places = []
        end = len(fed)
        for character in reversed(text):
            place = fed.rfind(character, 0, end)
            places.append(place)
            if place >= 0:
                end = place
        return places[::-1]
