"""Images, and each protocol's way to send one."""

import base64
import io

import numpy
from PIL import Image, ImageCms, PngImagePlugin


def picture(colour, size=(64, 48), format="PNG"):
    Image.new("RGB", size, colour).save(encoded := io.BytesIO(), format)
    return encoded.getvalue()


def _saved(image, format="PNG", **options):
    image.save(encoded := io.BytesIO(), format, **options)
    return encoded.getvalue()


def _scene():
    """Smooth, so that JPEG keeps it, and different from every side."""
    rows, columns = numpy.mgrid[0:48, 0:64]
    return Image.fromarray(numpy.dstack([rows * 5, columns * 4, rows + columns]).astype("uint8"))


def _sideways(format):
    (exif := Image.Exif())[0x0112] = 6
    return _saved(
        _scene().rotate(90, expand=True), format, exif=exif, **{"quality": 100} if format == "JPEG" else {}
    ), _saved(_scene())


def _deep_grey(format):
    grey = _scene().convert("L")
    return _saved(Image.fromarray(numpy.asarray(grey).astype("uint16") * 257), format), _saved(grey)


def _see_through(mode):
    cut, flat = _scene().convert(mode).convert("RGBA"), _scene().convert(mode).convert("RGB")
    cut.paste((0, 0, 0, 0), (0, 0, 32, 48))
    flat.paste("white", (0, 0, 32, 48))
    return _saved(cut.convert("LA") if mode == "L" else cut), _saved(flat)


def _with_profile():
    """Its profile swaps red and blue, as one for a wide gamut shifts them a little."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    return _saved(Image.merge("RGB", _scene().split()[::-1]), icc_profile=swapped), _saved(_scene())


def _with_history(kind):
    """An editor's record of its work, ahead of the metadata that says which way is up."""
    info = PngImagePlugin.PngInfo()
    getattr(info, kind)("history", "edit " * 500_000, zip=True)
    info.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>', zip=True)
    return _saved(_scene().rotate(90, expand=True), pnginfo=info), _saved(_scene())


def _unended(**options):
    whole = _saved(_scene(), "JPEG", quality=100, **options)
    return whole.removesuffix(b"\xff\xd9"), whole


def noise(**options):
    pixels = numpy.random.default_rng(0).integers(0, 256, (48, 64, 3), "uint8")
    return _saved(Image.fromarray(pixels), "JPEG", **options)


# Each gives a file, and a plain PNG of what a viewer shows for it.
SAVED = {
    "a photo taken sideways": lambda: _sideways("JPEG"),
    "a scan saved sideways": lambda: _sideways("TIFF"),
    "16-bit grey PNG": lambda: _deep_grey("PNG"),
    "16-bit grey TIFF": lambda: _deep_grey("TIFF"),
    "transparent colour": lambda: _see_through("RGB"),
    "transparent grey": lambda: _see_through("L"),
    "a colour profile": _with_profile,
    "CMYK for print": lambda: (_saved(_scene().convert("CMYK"), "JPEG", quality=100), _saved(_scene())),
    "a stereo photo": lambda: (
        _saved(_scene(), "MPO", save_all=True, append_images=[_scene().rotate(9)], quality=100),
        _saved(_scene()),
    ),
    "an animation": lambda: (
        _saved(_scene(), "WEBP", save_all=True, append_images=[_scene().rotate(9)], lossless=True),
        _saved(_scene()),
    ),
    "an editor's compressed text": lambda: _with_history("add_text"),
    "an editor's compressed XMP": lambda: _with_history("add_itxt"),
    "a huge colour profile": lambda: (_saved(_scene(), icc_profile=bytes(2 << 20)), _saved(_scene())),
    "a JPEG with no end marker": _unended,
    "a progressive JPEG with no end marker": lambda: _unended(progressive=True),
    "BMP": lambda: (_saved(_scene(), "BMP"), _saved(_scene())),
}


def image_part(protocol, image):
    """`image` is bytes or a URL."""
    is_url = isinstance(image, str)
    encoded = "" if is_url else base64.b64encode(image).decode()
    url = image if is_url else f"data:image/png;base64,{encoded}"
    inline = {"type": "base64", "media_type": "image/png", "data": encoded}
    blob = {"mimeType": "image/png", "data": encoded.replace("+", "-").replace("/", "_")}
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "anthropic": {"type": "image", "source": {"type": "url", "url": url} if is_url else inline},
        "gemini": {"fileData": {"fileUri": url}} if is_url else {"inlineData": blob},
    }[protocol]


def _parts(protocol, pieces):
    kind = {"responses": {"type": "input_text"}, "gemini": {}}.get(protocol, {"type": "text"})
    return [
        kind | {"text": piece} if isinstance(piece, str) and "://" not in piece else image_part(protocol, piece)
        for piece in pieces
    ]


def showing(protocol, *pieces):
    """The input field of a request with one user's message."""
    field = {"responses": "input", "gemini": "contents"}.get(protocol, "messages")
    return {field: [{"role": "user", "parts" if protocol == "gemini" else "content": _parts(protocol, pieces)}]}


def showing_in_result(protocol, text, image):
    ((field, asked),), parts = showing(protocol, "Look.").items(), _parts(protocol, [text, image])
    exchange = {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]},
            {"role": "tool", "tool_call_id": "a", "content": parts},
        ],
        "responses": [
            {"type": "function_call", "call_id": "a", "name": "look"},
            {"type": "function_call_output", "call_id": "a", "output": parts},
        ],
        "anthropic": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]},
        ],
        "gemini": [
            {"role": "model", "parts": [{"functionCall": {"id": "a", "name": "look"}}]},
            {"parts": [{"functionResponse": {"name": "look", "response": {"output": text}, "parts": parts[1:]}}]},
        ],
    }
    return {field: asked + exchange[protocol]}


PDF_URL = "data:application/pdf;base64,JVBERi0xLjQKJSVFT0YK"
