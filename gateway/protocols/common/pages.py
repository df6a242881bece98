"""A page of a list, and the metadata that clients put on what they store."""

from typing import Annotated

from pydantic import Field

from gateway.conversation import Json

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


def list_body(data: list[Json], has_more: bool) -> Json:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}
