import signal

import pytest

from deployments.util.sandbox import OverLimit, Sandbox


@pytest.mark.parametrize("code", ["sum(range(10**12))", "len(bytearray(3 << 30))", "os.abort()"])
def test_a_call_that_is_slow_large_or_crashes_harms_no_other(code):
    sandbox = Sandbox("tests.support.sandboxed")
    with pytest.raises(OverLimit):
        sandbox.run(0.2, code)
    assert sandbox.run(1, "os.getppid()") == sandbox._helper.pid


def test_a_helper_that_was_killed_is_started_and_set_up_again():
    sandbox = Sandbox("tests.support.sandboxed")
    sandbox.set_up("six = 6")
    assert sandbox.run(1, "six") == 6
    sandbox._helper.kill()
    sandbox._helper.wait()
    assert sandbox.run(1, "six * 7") == 42


def test_a_frozen_helper_fails_the_call_that_waits_for_it_and_is_replaced(monkeypatch):
    sandbox = Sandbox("tests.support.sandboxed")
    assert sandbox.run(1, "1") == 1
    monkeypatch.setattr("deployments.util.sandbox._FROZEN_S", 1)
    sandbox._helper.send_signal(signal.SIGSTOP)
    with pytest.raises((RuntimeError, ConnectionError)):
        sandbox.run(1, "1")
    assert sandbox.run(1, "2") == 2
