"""An image's pixels, as a picture viewer shows them."""

from contextlib import suppress
from io import BytesIO

import numpy
from PIL import Image, ImageCms, ImageDraw, ImageOps

from gateway import conversation
from gateway.errors import invalid
from gateway.preprocess.image_files import loaded
from gateway.preprocess.images import DAMAGED


def decoded(image: conversation.Image) -> Image.Image:
    try:
        return _as_shown(loaded(image.data))
    except (OSError, ValueError, SyntaxError, RuntimeError):  # Pillow raises the third for a broken PNG
        if not image.is_old:
            raise invalid(image.param, DAMAGED) from None
    # The prompt has its place already, so the note must be a picture.
    ImageDraw.Draw(note := Image.new("RGB", (224, 224), "white")).text(
        (20, 100), "Damaged image", "black", font_size=24
    )
    return note


def _as_shown(image: Image.Image) -> Image.Image:
    with suppress(ValueError, SyntaxError, TypeError, KeyError):  # a viewer passes over bad metadata
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    alpha = image.getchannel("A") if image.mode == "RGBA" else None
    if image.mode not in ("RGB", "CMYK", "L", "LAB"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):
            image = (
                ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
    if alpha:
        image = Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), alpha)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips in place of scaling."""
    values = numpy.asarray(image)
    levels = values.astype(numpy.float32) * numpy.float32(255 if image.mode == "F" else 1 / 257)
    grey = Image.fromarray(numpy.nan_to_num(levels, copy=False).round().clip(0, 255).astype(numpy.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear))
    return grey
