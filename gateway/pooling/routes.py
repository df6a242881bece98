"""The table of embedding and rerank routes."""

from gateway.pooling.batch import PoolingRoute
from gateway.protocols.cohere import rerank
from gateway.protocols.gemini import embeddings as gemini
from gateway.protocols.gemini.request import MODEL_PATHS
from gateway.protocols.openai import embeddings

POOLING_ROUTES = {
    "embeddings": PoolingRoute("embed", ("/v1/embeddings",), embeddings.read),
    "embed_content": PoolingRoute(
        "embed", tuple(f"{model}:embedContent" for model in MODEL_PATHS), gemini.read_one, "gemini"
    ),
    "batch_embed_contents": PoolingRoute(
        "embed", tuple(f"{model}:batchEmbedContents" for model in MODEL_PATHS), gemini.read_batch, "gemini"
    ),
    "rerank": PoolingRoute("rerank", ("/v1/rerank", "/v2/rerank", "/rerank"), rerank.read),
}
