"""The table of what upstreams send."""

from dataclasses import dataclass

from gateway.protocols.anthropic.repair import AnthropicRepair
from gateway.protocols.anthropic.upstream_reply import AnthropicReader
from gateway.protocols.gemini.repair import GeminiRepair
from gateway.protocols.gemini.upstream_reply import GeminiReader
from gateway.protocols.openai.repair import ChatRepair
from gateway.protocols.openai.repair_media import EmbeddingsRepair, ImagesRepair
from gateway.protocols.openai.upstream_reply import ChatReader
from gateway.protocols.responses.repair import ResponsesRepair
from gateway.protocols.responses.upstream_reply import ResponsesReader
from gateway.protocols.upstream.reader import Reader
from gateway.protocols.upstream.repair import Repair
from gateway.relay.renaming import Path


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
