"""This is the table of protocols. A new one is a folder and a row here, and its routes and relaying follow."""

import dataclasses
import hashlib
from collections.abc import Iterator

from msgspec.structs import replace

from gateway.conversation import Conversation, Dialogue, Json, check_characters
from gateway.pooling.batch import Batch
from gateway.protocols.anthropic.protocol import ANTHROPIC
from gateway.protocols.cohere.protocol import COHERE
from gateway.protocols.common.dropped import reading
from gateway.protocols.common.known_parts import recalling
from gateway.protocols.common.old_images import with_ages
from gateway.protocols.common.protocol import ClientHints, Operation, Protocol
from gateway.protocols.gemini.protocol import GEMINI
from gateway.protocols.llama_cpp.protocol import LLAMA_CPP
from gateway.protocols.openai.protocol import OPENAI
from gateway.protocols.responses.protocol import RESPONSES
from gateway.protocols.upstream.format import UpstreamApi
from gateway.protocols.vllm.protocol import VLLM
from gateway.sse.payloads import text_at

# A client that shows no sign of its protocol is taken for one of the first.
PROTOCOLS = [OPENAI, RESPONSES, ANTHROPIC, GEMINI, LLAMA_CPP, COHERE, VLLM]


def operations() -> Iterator[Operation]:
    for protocol in PROTOCOLS:
        yield from protocol.operations


def operation_named(name: str) -> Operation:
    for operation in operations():
        if operation.name == name:
            return operation
    raise KeyError(name)


def read_conversation(
    operation: Operation, request: Json, keeps_pdfs: bool = False, refuses: bool = True
) -> Conversation:
    """Read a request that generates. What raygate cannot obey is refused, or named in `dropped`.

    Without `refuses`, all of that is left out. This is for a look at a request that an upstream may get as it is.
    """
    assert operation.read, "only an operation that generates has a conversation"
    with reading(refuses) as left_out:
        conversation = operation.read(request)
        check_characters(conversation)
        source = conversation.input
        if isinstance(source, Dialogue):
            source = with_ages(source, keeps_pdfs)
    return replace(conversation, input=source, dropped=frozenset(left_out.dropped))


def read_next_turn(operation: Operation, request: Json, salt: str | None) -> Conversation:
    """Read a request for a local model, but for the messages and tools that earlier turns have had too.

    Like the engine's cache, those are shared only under the same `salt` of a key, and the same one of the request's.
    """
    own_salt = hashlib.sha256(text_at(request, "cache_salt").encode()).digest()  # its length is not checked yet
    with recalling((salt, own_salt)):
        return read_conversation(operation, request)


def read_batch(operation: Operation, request: Json) -> Batch:
    """Read a request that pools. What raygate cannot obey is refused, or named in `dropped`."""
    assert operation.read_batch, "only an operation that pools has a batch"
    with reading() as left_out:
        batch = operation.read_batch(request)
    return dataclasses.replace(batch, dropped=frozenset(left_out.dropped))


def upstream_apis() -> dict[str, UpstreamApi]:
    return {protocol.upstream.name: protocol.upstream for protocol in PROTOCOLS if protocol.upstream}


def protocol_of_client(hints: ClientHints) -> Protocol:
    """Return the protocol to answer in, on a route that several protocols share."""
    for protocol in PROTOCOLS:
        if protocol.is_its_client(hints):
            return protocol
    return PROTOCOLS[0]
