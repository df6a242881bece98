"""HAProxy must end with the actor that started it. tests/end_to_end/hosts shows that on a real node."""

import subprocess
import sys

import psutil

from tests.support.server import eventually

PARENT = """
import subprocess, sys
from deployments.cluster.tied_child import tied_to_this_thread
print(subprocess.Popen(tied_to_this_thread(("sleep", "60"))).pid, flush=True)
sys.stdin.read()
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_tied_program_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        eventually(lambda: child.cmdline() == ["sleep", "60"])
        parent.kill()
    eventually(lambda: has_ended(child), timeout=10)
