"""Anthropic's SDK uploads a file on the same route as OpenAI's, and expects other names in the reply."""

from datetime import UTC, datetime

from gateway.conversation import Json


def as_file_metadata(file: Json, media_type: str | None) -> Json:
    return {
        "id": file["id"],
        "type": "file",
        "filename": file["filename"],
        "mime_type": media_type or "application/octet-stream",
        "size_bytes": file["bytes"],
        "created_at": datetime.fromtimestamp(file["created_at"], UTC).isoformat(),
        "downloadable": True,
    }
