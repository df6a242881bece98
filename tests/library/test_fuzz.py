from contextlib import closing
from itertools import islice

import pytest

from tests.fuzz.targets import TARGETS, run


@pytest.mark.parametrize("name", TARGETS)
def test_a_seeded_run_finds_no_fault(name):
    with closing(run(name, seed=0)) as results:
        assert list(filter(None, islice(results, 300))) == []
