"""A format that raygate knows by itself needs neither vLLM nor torch in the processes in front of an engine."""

import pickle
import subprocess
import sys

import psutil
import pytest

from deployments.grammar.checker import GrammarChecker
from gateway.conversation import Constraint
from gateway.errors import UnusableSchema
from tests.support.families import marked_tokenizer, new_tokenizer, template
from tests.support.server import ROOT

INGRESS = """
from deployments.util.imports import hide_torch_from_transformers
hide_torch_from_transformers()
import deployments.ingress.deployment
from deployments.adapter.actor import AdapterModel
from gateway.config.models import ModelSpec
from gateway.loading import load_model
from gateway.preprocess.prepare import prepare
from gateway.protocols import read_conversation
from gateway.protocols.openai.protocol import CHAT

spec = ModelSpec(name="a", source=sys.argv[1])
model = load_model(spec, None)
request = {"model": "a", "messages": [{"role": "user", "content": "Hi"}], "guided_grammar": 'start: "a"'}
request["tools"] = [{"function": {"name": "look", "strict": True}}]
prepared = prepare(model, CHAT, read_conversation(CHAT, request))
assert (model.format.tool_parser, model.format.reasoning_parser) == ("qwen3_coder", "qwen3") and prepared.grammar
result = AdapterModel(model.tokenizer.backend_tokenizer.to_str(), "", spec, model.format), prepared.reply_plan("a", 0)
"""
ADAPTER = """
from gateway.events import EngineChunk

model, plan = pickle.load(sys.stdin.buffer)
result = model.load()(plan).push(EngineChunk([100, 101], 0, "length"))
"""
REPORT = """
pickle.dump((result, {"vllm", "torch", "transformers"} & sys.modules.keys()), sys.stdout.buffer)
"""


def run(program, *words, given=None):
    command = [sys.executable, "-c", f"import pickle, sys{program}{REPORT}", *map(str, words)]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(given), cwd=ROOT))


def test_the_ingress_and_the_adapter(tmp_path):
    new_tokenizer(template("qwen3_coder", "qwen3")).save_pretrained(tmp_path)
    for_adapter, imported = run(INGRESS, tmp_path)
    assert imported == {"transformers"}
    reply, imported = run(ADAPTER, given=for_adapter)
    assert (b"chat.completion" in reply[0], imported) == (True, set())


def test_the_checker_starts_ahead_of_any_grammar_and_checks_every_kind():
    checker = GrammarChecker()
    check = checker.for_model(marked_tokenizer())
    helper = psutil.Process(checker._sandbox._helper.pid)
    checker._allow_compiling()
    try:
        for kind, value in [("json_schema", "{}"), ("regex", "a+"), ("choice", '["a"]'), ("grammar", 'start: "a"')]:
            assert check(Constraint(kind, value)).constraint.kind == kind
        with pytest.raises(UnusableSchema, match="nothing matches it"):
            check(Constraint("grammar", "root ::= root"))
        libraries = " ".join(mapping.path for mapping in helper.memory_maps())
        assert ("xgrammar" in libraries, "libtorch" in libraries) == (True, False)
    finally:
        checker.stop()
    assert not helper.is_running()
