"""Machines with GPUs, as far as a process can tell without running a kernel."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import ROOT
from tests.support.toolkits import write_toolkit


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    mib: int


# By Ray's names for them.
CARDS = {
    "L40S": Card("NVIDIA L40S", 89, 46068),
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 81559),
    "B200": Card("NVIDIA B200", 100, 183359),
}


class Machine:
    def __init__(self, folder, card, *, toolkit):
        """`toolkit` is the major version of its CUDA toolkit, or None."""
        self._folder = Path(folder)
        card = CARDS[card]
        defines = [f'-DCARD_NAME="{card.name}"', f"-DCARD_CAPABILITY={card.capability}", f"-DCARD_MIB={card.mib}"]
        for source, library in [("nvml.c", "libnvidia-ml.so.1"), ("driver.c", "libcuda.so.1")]:
            command = ["cc", "-shared", "-fPIC", *defines, Path(__file__).with_name(source)]
            subprocess.run([*command, "-o", self._folder / library], check=True)
        # Nothing of the real machine's may count: its toolkit, its cards, or its choice of kernels.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM", "CUDA"))}
        self.environment |= {
            "LD_LIBRARY_PATH": str(folder),
            "CUDA_HOME": str(write_toolkit(self._folder / "cuda", toolkit) if toolkit else self._folder / "absent"),
            "FLASHINFER_WORKSPACE_BASE": str(folder),
            "FLASHINFER_CUBINS_REPOSITORY": "unreachable",  # vLLM would ask NVIDIA's server whether it is there
            "HF_HUB_OFFLINE": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }

    def run(self, *arguments, **variables):
        """Python, in a new process, since vLLM picks its platform once."""
        command, environment = [sys.executable, *arguments], self.environment | variables
        done = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True, timeout=600)
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
        return done.stdout

    def ask(self, module, question, **variables):
        """What `answer(question)` of a module in this folder returns."""
        answer = self._folder / "answer.json"
        code = f"import json; from tests.cuda.{module} import answer; "
        self.run("-c", code + f"json.dump(answer({question!r}), open({str(answer)!r}, 'w'))", **variables)
        return json.loads(answer.read_text())
