"""Which images the gateway takes, judged without decoding them."""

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
    hosts: Annotated[list[str], ONE_OR_MANY] = []
    max_bytes: int = Field(24 << 20, ge=1, le=1 << 30)
    max_pixels: int = Field(65_000_000, ge=1, le=89_000_000)  # beyond this, Pillow has a limit of its own
    max_count: int = Field(100, ge=0, le=1000)
    timeout_s: float = Field(10, gt=0, le=600)

    @field_validator("hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        if any("/" in host or "@" in host for host in hosts):
            raise ValueError("each should be a host, not a URL: example.com, *.example.com or 10.0.0.5:9000")
        return [host.strip().lower().replace("[", "[[]") for host in hosts]

    def allows(self, url: URL) -> bool:
        host = url.host_subcomponent or ""
        is_listed = any(fnmatchcase(name, each) for each in self.hosts for name in (host, f"{host}:{url.port}"))
        return is_listed and url.scheme in ("http", "https")

    def check_size(self, size: int, param: str) -> None:
        if size > self.max_bytes:
            raise invalid(
                param, f"the image has over {self.max_bytes} bytes, which is the gateway's `images.max_bytes`"
            )

    @property
    def max_total_pixels(self) -> int:
        """A replica holds a request's images decoded, all at once."""
        return _LARGEST_AT_ONCE * self.max_pixels if "max_pixels" in self.model_fields_set else _PIXELS_BY_DEFAULT

    def check(self, data: bytes, param: str) -> int:
        """Returns its pixels."""
        from PIL import Image  # it comes with vLLM, so a relay lacks it

        self.check_size(len(data), param)
        too_large = f"which is over the {self.max_pixels} of the gateway's `images.max_pixels`"
        try:
            width, height = opened(data).size
        except Image.DecompressionBombError:
            raise invalid(
                param, f"the image has over {2 * (Image.MAX_IMAGE_PIXELS or 0)} pixels, {too_large}"
            ) from None
        except (OSError, ValueError, RuntimeError):
            is_known = (media_type_of(data) or "").removeprefix("image/").upper() in FORMATS
            raise invalid(
                param, DAMAGED if is_known else f"it is not an image in one of the formats {', '.join(FORMATS)}"
            ) from None
        if width * height > self.max_pixels:
            raise invalid(param, f"the image has {width} by {height} pixels, {too_large}")
        return int(width * height)
