"""This module decides which images the gateway takes, without decoding them."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field, field_validator
from yarl import URL

from gateway.errors import invalid
from gateway.preprocess.image_files import FORMATS, opened
from gateway.protocols.common.images import media_type_of
from gateway.validation import ONE_OR_MANY, Section

_LARGEST_AT_ONCE = 8
_PIXELS_BY_DEFAULT = 288_000_000  # of all of a request's images
DAMAGED = "the image is damaged or incomplete"


class ImageRules(Section):
    """These rules apply to the images in a prompt for a local model."""

    hosts: Annotated[list[str], ONE_OR_MANY] = []
    """The URLs of images and PDFs are fetched only from these hosts. A name may have wildcards, and one with no
    port allows any port."""
    max_bytes: int = Field(24 << 20, ge=1, le=1 << 30)
    """One image may be this large. A request fetches at most 64 MiB in all."""
    max_pixels: int = Field(65_000_000, ge=1, le=89_000_000)  # beyond this, Pillow has a limit of its own
    """One image may have this many pixels. All of a request's may have 288 million, or eight times the value that you
    set."""
    max_count: int = Field(100, ge=0, le=1000)
    """A request may have this many images. The model's `engine.limit_mm_per_prompt` also applies."""
    timeout_s: float = Field(10, gt=0, le=600)
    """Fetching one image may take this long, including redirects."""

    @field_validator("hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        if any("/" in host or "@" in host for host in hosts):
            raise ValueError("each should be a host, not a URL: example.com, *.example.com or 10.0.0.5:9000")
        return [host.strip().lower().replace("[", "[[]") for host in hosts]

    def allows(self, url: URL) -> bool:
        if url.scheme not in ("http", "https"):
            return False
        host = url.host_subcomponent or ""
        host_and_port = f"{host}:{url.port}"
        return any(fnmatchcase(host, pattern) or fnmatchcase(host_and_port, pattern) for pattern in self.hosts)

    def check_size(self, size: int, param: str, noun: str = "image") -> None:
        if size > self.max_bytes:
            problem = f"the {noun} has over {self.max_bytes} bytes, which is the gateway's `images.max_bytes`"
            raise invalid(param, problem)

    @property
    def max_total_pixels(self) -> int:
        """Return the limit for a whole request, whose images a replica holds decoded all at once."""
        if "max_pixels" in self.model_fields_set:
            return _LARGEST_AT_ONCE * self.max_pixels
        return _PIXELS_BY_DEFAULT

    def check(self, data: bytes, param: str) -> int:
        """Refuse an image that is too large or cannot be read, and return the pixels of any other."""
        from PIL import Image  # it comes with vLLM, so a relay lacks it

        self.check_size(len(data), param)
        too_large = f"which is over the {self.max_pixels} of the gateway's `images.max_pixels`"
        try:
            width, height = opened(data).size
        except Image.DecompressionBombError:
            pillows_limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise invalid(param, f"the image has over {pillows_limit} pixels, {too_large}") from None
        except (OSError, ValueError, RuntimeError):
            raise invalid(param, _why_unreadable(data)) from None
        if width * height > self.max_pixels:
            raise invalid(param, f"the image has {width} by {height} pixels, {too_large}")
        return int(width * height)


def _why_unreadable(data: bytes) -> str:
    media_type = media_type_of(data) or ""
    if media_type.removeprefix("image/").upper() in FORMATS:
        return DAMAGED
    return f"it is not an image in one of the formats {', '.join(FORMATS)}"
