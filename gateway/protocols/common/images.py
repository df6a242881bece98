"""Images in requests, for every protocol's reader and for the requests to upstreams."""

import base64

from gateway.conversation import Image, Piece
from gateway.errors import invalid, unsupported


def inline_image(encoded: str, media_type: str, param: str, detail: str | None = None) -> Image:
    if not (media_type := media_type.lower()).startswith("image/"):
        raise unsupported(param, f"Only text and images are supported, not '{media_type[:40]}'.")
    try:
        data = base64.urlsafe_b64decode(encoded + "==")  # it reads both alphabets, and Google's SDK writes this one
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
    return base64.b64encode(image.data).decode()


def url_of(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{base64_of(image)}"
