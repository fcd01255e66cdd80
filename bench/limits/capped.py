"""Run `edgeexit ARGUMENTS` under the memory cap, and then print its resource usage, as JSON.

This process stays small, because a child's peak memory counts its parent's at the fork.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time

CAP_MB = 512


def main(arguments: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_MB << 20, CAP_MB << 20))
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "edgeexit", *arguments], stdout=2) as child:
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        _, status, usage = os.wait4(child.pid, 0)
    metrics = {
        "exit_status": os.waitstatus_to_exitcode(status),
        "seconds": round(time.perf_counter() - started, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mb": round(usage.ru_maxrss / 1024),
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(sys.argv[1:])
