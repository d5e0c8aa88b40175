"""What it costs a new process, with an empty cache and no PyTorch, to trace the matmul and compile it to PTX."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from matmul import matmul

import tmajit as tj

with tempfile.TemporaryDirectory() as cache:
    os.environ["TMAJIT_CACHE_DIR"] = cache
    square = tj.TensorSpec((4096, 4096), tj.bfloat16)
    started, cpu_started = time.perf_counter(), time.process_time()
    matmul.compile(square, square, square)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
print(
    json.dumps(
        {"seconds": round(seconds, 3), "cpu_seconds": round(cpu_seconds, 3), "peak_megabytes": peak_kilobytes // 1000}
    )
)
