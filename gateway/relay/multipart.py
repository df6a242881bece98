"""A multipart form is relayed as it came, except for the model's name and the patched fields."""

import base64
import uuid
from collections.abc import Mapping
from copy import copy
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any, Self

from gateway.errors import GatewayError
from gateway.protocols.common.images import media_type_of
from gateway.protocols.common.wire import to_json

_MAX_PARTS = 256
_MAX_HEADER_BYTES = 8 << 10
_BLANK_LINE = b"\r\n\r\n"


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


class Form:
    """A form knows the names of all its parts, and has the values of `model` and `stream` in `fields`."""

    def __init__(self, body: bytes, content_type: str) -> None:
        self.content_type = content_type
        self._delimiter = b"\r\n--" + _boundary_in(content_type)

        # With a line end in front of the body, the first delimiter looks like the others.
        pieces = (b"\r\n" + body).split(self._delimiter, _MAX_PARTS + 1)
        if len(pieces) < 3 or not pieces[-1].startswith(b"--"):
            raise GatewayError(
                f"The body is not a complete multipart form of up to {_MAX_PARTS} parts.", code="invalid_value"
            )
        self._preamble, *self._parts, self._closing = pieces

        self.names: list[str] = []
        self.fields: dict[str, str] = {}
        for part in self._parts:
            headers_end = part.find(_BLANK_LINE, 0, _MAX_HEADER_BYTES)
            name = _name_in(part[: max(headers_end, 0)])
            self.names.append(name)
            if name in ("model", "stream"):
                self.fields[name] = part[headers_end + len(_BLANK_LINE) :].decode(errors="replace")

    def as_json(self) -> list[dict[str, str]]:
        """Return an object for each part: a field under its name, or a file's name and its content as a data URL."""
        values = []
        for name, part in zip(self.names, self._parts, strict=True):
            headers, content = _split(part)
            file_name = headers.get_filename()
            if file_name is None and headers.get_content_maintype() == "text":
                values.append({name: content.decode(errors="replace")})
                continue
            media_type = media_type_of(content) or headers.get_content_type()
            if file_name is not None and "content-type" not in headers and media_type == "text/plain":
                media_type = "application/octet-stream"
            url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
            values.append({"filename": file_name or "", "file_data": url})
        return values

    def changed(self, before: list[dict[str, str]], after: list[dict[str, str]]) -> Self:
        """Return the form with the changes that were made to the result of `as_json`."""
        form = copy(self)
        form._parts = list(self._parts)
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            if new == old:
                continue
            if len(new) == 1:
                ((name, text),) = new.items()
                part = _part_for(_quotable(name), text)
            else:
                part = _file_part_for(self.names[place], new["filename"], new["file_data"])
            if self._delimiter in part:
                raise GatewayError("A changed part of the form holds the form's boundary.", code="invalid_value")
            form._parts[place] = part
        return form

    def with_model(self, model: str, patch: Mapping[str, Any] | None = None) -> bytes:
        """Return the body with another model, and with the patch's fields. In the patch, None removes a field."""
        values = dict(patch or {})
        values["model"] = model

        parts = []
        for name, part in zip(self.names, self._parts, strict=True):
            if name not in values:
                parts.append(part)
            elif values[name] is not None:
                parts.append(_part_for(name, values[name]))
        for name, value in values.items():
            if name not in self.names and value is not None:
                parts.append(_part_for(name, value))

        body = self._delimiter.join([self._preamble, *parts, self._closing])
        return body[2:]  # without the line end that was put in front


def form_of(fields: Mapping[str, Any], file_name: str, media_type: str, content: bytes) -> tuple[bytes, str]:
    """Return a form with these fields and one file, and its content type."""
    parts = []
    for name, value in fields.items():
        if isinstance(value, list):
            parts += [_part_for(f"{_quotable(name)}[]", item) for item in value]
        else:
            parts.append(_part_for(_quotable(name), value))
    parts.append(_file_head("file", file_name, media_type or "application/octet-stream"))

    boundary = uuid.uuid4().hex
    delimiter = f"\r\n--{boundary}".encode()
    head = b"".join(delimiter + part for part in parts).removeprefix(b"\r\n")
    return b"".join([head, content, delimiter, b"--\r\n"]), f"multipart/form-data; boundary={boundary}"


def _boundary_in(content_type: str) -> bytes:
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary() or ""
    return boundary.encode(errors="replace")


def _name_in(header_lines: bytes) -> str:
    headers = BytesHeaderParser().parsebytes(header_lines.lstrip())
    return str(headers.get_param("name", header="content-disposition"))


def _split(part: bytes) -> tuple[Message, bytes]:
    header_lines, _, content = part.partition(_BLANK_LINE)
    return BytesHeaderParser().parsebytes(header_lines[:_MAX_HEADER_BYTES].lstrip()), content


def _quotable(name: str) -> str:
    return name.translate(dict.fromkeys(b'"\\\r\n', "_"))


def _file_part_for(name: str, file_name: str, data_url: str) -> bytes:
    media_type, _, encoded = data_url.removeprefix("data:").partition(";base64,")
    return _file_head(name, file_name, media_type) + base64.b64decode(encoded)


def _file_head(name: str, file_name: str, media_type: str) -> bytes:
    disposition = f'form-data; name="{_quotable(name)}"; filename="{_quotable(file_name)}"'
    headers = f"\r\nContent-Disposition: {disposition}\r\nContent-Type: {_quotable(media_type)}"
    return headers.encode(errors="replace") + _BLANK_LINE


def _part_for(name: str, value: Any) -> bytes:
    text = value.encode() if isinstance(value, str) else to_json(value)
    return b'\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b' % (name.encode(), text)
