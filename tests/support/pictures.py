"""Images, and each protocol's way to send one."""

import base64
import io

from PIL import Image


def picture(colour, size=(64, 48), format="PNG"):
    Image.new("RGB", size, colour).save(encoded := io.BytesIO(), format)
    return encoded.getvalue()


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
