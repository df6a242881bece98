"""A multipart form, of which only the model's name changes."""

from email.message import Message
from email.parser import BytesHeaderParser

from gateway.errors import GatewayError

_MAX_PARTS = 256
_MAX_HEADER_BYTES = 8 << 10


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


class Form:
    def __init__(self, body: bytes, content_type: str) -> None:
        header = Message()
        header["content-type"] = self.content_type = content_type
        self._delimiter = b"\r\n--" + (header.get_boundary() or "").encode(errors="replace")
        self._parts = (b"\r\n" + body).split(self._delimiter, _MAX_PARTS + 1)
        if len(self._parts) < 3 or not self._parts[-1].startswith(b"--"):
            raise GatewayError(
                f"The body is not a complete multipart form of up to {_MAX_PARTS} parts.", code="invalid_value"
            )
        self._model_places = []
        self.fields: dict[str, str] = {}
        for place, part in enumerate(self._parts[1:-1], 1):
            end = part.find(b"\r\n\r\n", 0, _MAX_HEADER_BYTES)
            headers = BytesHeaderParser().parsebytes(part[: max(end, 0)].lstrip())
            if (name := str(headers.get_param("name", header="content-disposition"))) in ("model", "stream"):
                self.fields[name] = part[end + 4 :].decode(errors="replace")
                if name == "model":
                    self._model_places.append(place)

    def with_model(self, model: str) -> bytes:
        parts = self._parts.copy()
        for place in self._model_places:
            parts[place] = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + model.encode()
        return self._delimiter.join(parts)[2:]
