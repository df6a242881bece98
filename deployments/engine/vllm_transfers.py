"""vLLM frees a prefiller's blocks only for a request that reaches the decoder's engine. This covers the others."""

from typing import Any

from deployments.engine.remote_prefill import Transfer


class UnsentTransfers:
    """Once the engine has a request it may be copying the blocks, so only it may release them."""

    def __init__(self, llm: Any) -> None:
        self._transfers: dict[str, Transfer] = {}  # by request id
        if llm.vllm_config.kv_transfer_config:
            self._send, llm.engine_core.add_request_async = llm.engine_core.add_request_async, self._note_and_send

    def add(self, id: str, transfer: Transfer) -> None:
        self._transfers[id] = transfer

    def release(self, id: str) -> None:
        if transfer := self._transfers.pop(id, None):
            transfer.release()

    async def _note_and_send(self, request: Any) -> None:
        self._transfers.pop(request.external_req_id, None)
        await self._send(request)
