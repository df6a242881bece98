from functools import cache

import pytest
from huggingface_hub import snapshot_download

from gateway import Preprocessor
from tests.gateway.families.models import DEEPSEEK_MARKERS, ENCODED_MARKERS, GRANITE, UNWRITTEN_MARKERS
from tests.support.outside import TEMPLATE_FILES, why_skipped
from tests.support.vocabularies import write_mistral, write_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Gives the library's preprocessor for a name in `models.py`, with nothing set but its source."""

    @cache
    def load(name):
        folder = tmp_path_factory.mktemp("model")
        if name == "granite":
            source = snapshot_download(GRANITE, allow_patterns=["*.json", "*.jinja"])
        elif name.startswith("tekken-v"):
            source = write_mistral(folder, int(name.removeprefix("tekken-v")))
        elif name == "mistral-large-4":
            source = write_mistral(folder, 15, efforts=["low", "medium", "high"])
        elif name in ENCODED_MARKERS:
            source = write_model(folder, name, None, ENCODED_MARKERS[name], name)
        elif name.startswith("deepseek_v"):
            source = write_model(folder, name, None, DEEPSEEK_MARKERS, name)
        elif name in TEMPLATE_FILES:
            source = write_model(folder, name, TEMPLATE_FILES[name].read_text(), UNWRITTEN_MARKERS.get(name, ""))
        else:
            pytest.skip(why_skipped("this family's template"))
        return Preprocessor.for_model(source)

    yield load
    load.cache_clear()
