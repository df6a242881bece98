"""Which images the gateway takes, judged without decoding them."""

from fnmatch import fnmatchcase
from io import BytesIO
from typing import Annotated

from pydantic import Field, field_validator
from yarl import URL

from gateway.conversation import Image as Sent
from gateway.errors import invalid
from gateway.validation import ONE_OR_MANY, Section

_LARGEST_AT_ONCE = 8
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class ImageRules(Section):
    hosts: Annotated[list[str], ONE_OR_MANY] = []
    max_bytes: int = Field(20 << 20, ge=1, le=1 << 30)
    max_pixels: int = Field(36_000_000, ge=1, le=89_000_000)  # beyond this, Pillow has a limit of its own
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
            raise invalid(param, f"an image may have up to {self.max_bytes} bytes")

    def check_all(self, images: list[Sent]) -> None:
        """A replica holds a request's images decoded, all at once."""
        if sum(self.check(each.data, each.param) for each in images) > (limit := _LARGEST_AT_ONCE * self.max_pixels):
            raise invalid(images[-1].param, f"a request's images may have up to {limit} pixels in total")

    def check(self, data: bytes, param: str) -> int:
        """Returns its pixels."""
        from PIL import Image  # it comes with vLLM, so a relay lacks it

        self.check_size(len(data), param)
        try:
            width, height = Image.open(BytesIO(data), formats=_FORMATS).size
        except Image.DecompressionBombError:
            width, height = self.max_pixels, 2
        except (OSError, ValueError):
            raise invalid(param, f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
        if width * height > self.max_pixels:
            raise invalid(param, f"an image may have up to {self.max_pixels} pixels")
        return int(width * height)
