"""The table of what upstreams send."""

from dataclasses import dataclass

from gateway.relay.readers.anthropic import AnthropicReader
from gateway.relay.readers.base import Reader
from gateway.relay.readers.chat import ChatReader
from gateway.relay.readers.gemini import GeminiReader
from gateway.relay.readers.responses import ResponsesReader
from gateway.relay.renaming import Path
from gateway.relay.repair.anthropic import AnthropicRepair
from gateway.relay.repair.base import Repair
from gateway.relay.repair.chat import ChatRepair
from gateway.relay.repair.gemini import GeminiRepair
from gateway.relay.repair.media import EmbeddingsRepair, ImagesRepair
from gateway.relay.repair.responses import ResponsesRepair


@dataclass(frozen=True, slots=True)
class Dialect:
    repair: type[Repair]
    reader: type[Reader] | None = None
    model_paths: tuple[Path, ...] = (("model",),)
    names_events: bool = False
    ends_with_done: bool = False
    takes_comments: bool = True  # and `[DONE]`


DIALECTS = {
    "chat": Dialect(ChatRepair, ChatReader, ends_with_done=True),
    "completions": Dialect(ChatRepair, ends_with_done=True),
    "responses": Dialect(ResponsesRepair, ResponsesReader, (("model",), ("response", "model")), names_events=True),
    "anthropic": Dialect(AnthropicRepair, AnthropicReader, (("model",), ("message", "model")), names_events=True),
    "gemini": Dialect(GeminiRepair, GeminiReader, (("modelVersion",),), takes_comments=False),
    "images": Dialect(ImagesRepair, names_events=True),
    "image_edits": Dialect(ImagesRepair, names_events=True),
    "embeddings": Dialect(EmbeddingsRepair),
    "rerank": Dialect(Repair),
    "count": Dialect(Repair),
}
