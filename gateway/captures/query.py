"""A `CaptureFilter` says which captures are asked for, and in which form."""

from gateway.captures.export import Form
from gateway.explain.query import Selection


class CaptureFilter(Selection):
    request: str | None = None  # its id
    unfinished: bool = False  # also the replies that failed or were cancelled
    only: Form = "all"
