import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "compile_cost.py"


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
def test_compiling_the_matmul_is_light():
    """The time limit is loose, as a busy machine is slow; the benchmark prints the real figure."""
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[1])}
    cost = json.loads(subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, check=True).stdout)
    assert cost["peak_megabytes"] < 300 and cost["cpu_seconds"] < 2
