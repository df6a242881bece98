"""Preprocessing and postprocessing with no Ray and no engine: .venv/bin/python examples/library.py"""

from gateway import EngineChunk, Postprocessor, Preprocessor

preprocessor = Preprocessor("HuggingFaceTB/SmolLM2-135M-Instruct")
request = {"model": "chat", "messages": [{"role": "user", "content": "Capital of France?"}], "stream": True}
prepared = preprocessor.prepare(request)
print(repr(prepared.text), "->", prepared.token_count, "tokens")

# An engine would make these from prepared.token_ids.
tokenizer = preprocessor.tokenizer
chunks = [EngineChunk(tokenizer.encode("Paris")), EngineChunk([tokenizer.eos_token_id], finish_reason="stop")]

reply = Postprocessor(prepared, tokenizer)
wire, taken = reply.push_many(chunks)
print(b"".join(wire).decode(), end="")
print(taken, "engine chunks ->", len(wire), "wire chunks; done:", reply.done)
