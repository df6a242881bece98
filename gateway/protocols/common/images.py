"""Images in requests, for every protocol's reader and for the requests to upstreams."""

import base64
import string
from collections.abc import Iterator

from gateway.conversation import Image, Piece
from gateway.errors import invalid, unsupported

_SLICE = 3 << 18  # other threads run between two
_IGNORED = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))


def _decoded(encoded: str) -> Iterator[bytes]:
    """It reads both alphabets, since Google's SDK writes the one for URLs."""
    digits = b""
    for start in range(0, len(encoded), _SLICE):
        digits += encoded[start : start + _SLICE].encode("ascii").translate(None, _IGNORED)
        yield base64.urlsafe_b64decode(digits[: (whole := len(digits) - len(digits) % 4)])
        digits = digits[whole:]
    yield base64.urlsafe_b64decode(digits + b"==")


def inline_image(encoded: str, media_type: str, param: str, detail: str | None = None) -> Image:
    if not (media_type := media_type.lower()).startswith("image/"):
        raise unsupported(param, f"Only text and images are supported, not '{media_type[:40]}'.")
    try:
        data = b"".join(_decoded(encoded))
    except ValueError:
        data = b""
    if not data:
        raise invalid(param, "the image's data is empty or not base64")
    return Image(param, data, media_type.replace("/jpg", "/jpeg"), detail=detail)


def image_at(url: str, param: str, detail: str | None = None) -> Image:
    head, _, rest = (url := url.strip()).partition(",")
    if (head := head.lower()).startswith("data:") and head.endswith(";base64"):
        return inline_image(rest, head.removeprefix("data:").partition(";")[0], param, detail)
    if not head.startswith(("http://", "https://")):
        raise invalid(param, "an image needs an http or https URL, or one of the form data:image/png;base64,…")
    return Image(param, url=url, detail=detail)


def only_texts(pieces: list[Piece]) -> list[str]:
    for piece in pieces:
        if isinstance(piece, Image):
            raise unsupported(piece.param, "Only a user's message or a tool's result can hold an image.")
    return list(map(str, pieces))


def base64_of(image: Image) -> str:
    slices = (image.data[start : start + _SLICE] for start in range(0, len(image.data), _SLICE))
    return "".join(base64.b64encode(each).decode() for each in slices)


def url_of(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{base64_of(image)}"
