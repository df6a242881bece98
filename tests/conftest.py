import gc
import os

import anthropic
import openai
import pytest
from google import genai
from hypothesis import HealthCheck, settings

from deployments.cli.launch.environment import turn_off_reports

os.environ.pop("RAY_ADDRESS", None)  # the tests start their own cluster, and must never reach the user's
turn_off_reports()
gc.set_threshold(50_000)  # as in the ingress; by default it would scan vLLM and the SDKs again and again
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These run only when they are named, as their own make targets do.
collect_ignore = [
    "cuda",
    "end_to_end/agents",
    "end_to_end/chaos",
    "end_to_end/fleet",
    "end_to_end/gpu",
    "end_to_end/hosts",
    "end_to_end/launch",
    "end_to_end/real_models",
    "end_to_end/replicas_and_images",
    "end_to_end/soak",
    "end_to_end/swapping_on_nodes",
]


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres, programs

    if programs() is None:
        pytest.skip("PostgreSQL is not installed, so the store was not tested on it")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    from tests.support.tokenizers import tokenizer_of_kind

    return tokenizer_of_kind("byte-level")


@pytest.fixture(scope="session")
def preprocessor(smol):
    from gateway import Preprocessor

    return Preprocessor(smol)


@pytest.fixture
def sdk(server, http):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120) as client:
        yield client


@pytest.fixture
def claude(server, http):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120) as client:
        yield client


@pytest.fixture
def gemini(server, http):
    with genai.Client(api_key="unused", http_options={"base_url": server.url}) as client:
        yield client
