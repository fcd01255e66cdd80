import subprocess
import sys
import threading

import psutil
import pytest

from bench.soak.resources import find_growth, measure_idle_usage, read_usage
from bench.soak.run import find_misses, run_soak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")

INTERPRETER = """
import socket, subprocess, sys, threading
from concurrent.futures import ThreadPoolExecutor
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture
def interpreter():
    """Yield a Python process, and a function that executes a statement in it."""
    command = [sys.executable, "-c", INTERPRETER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def execute_statement(statement):
            print(statement, file=child.stdin, flush=True)
            assert child.stdout.readline()

        execute_statement("pass")
        yield psutil.Process(child.pid), execute_statement


def test_run_soak_after_two_rounds_of_faults_loses_and_leaks_nothing(tmp_path):
    metrics = run_soak(tmp_path, frame_count=3000, round_count=2, warm_up_count=1)
    misses = find_misses(metrics)
    assert not misses, "\n".join(misses)
    assert metrics["frames"] >= 3000
    for key in ("classified", "gated", "from_live_cameras", "snapshots", "collected_images"):
        assert metrics[key], key


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("file = open('/dev/zero')", "file_descriptors grew from 3 to 4, by ['/dev/zero']"),
        ("server = socket.create_server(('127.0.0.1', 0))", "by ['AF_INET socket LISTEN']"),
        ("t = threading.Timer(600, print); t.daemon = True; t.start()", "threads grew from 1 to 2"),
        ("child = subprocess.Popen('cat', stdin=-1)", "children grew from 0 to 1, by ['cat']"),
        ("data = b'x' * 8_000_000", "private_mb grew"),
    ],
)
def test_find_growth_after_leak_names_the_resource(interpreter, statement, expected):
    process, execute_statement = interpreter
    baselines = [read_usage(process)]
    execute_statement(statement)
    usage = measure_idle_usage(process, baselines, timeout_s=0.3)
    assert expected in "\n".join(find_growth(usage, baselines))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs thread names in /proc")
def test_find_growth_ignores_growing_pool_but_reports_second_pool(interpreter):
    process, execute_statement = interpreter
    execute_statement("pool = ThreadPoolExecutor(2, 'update'); pool.submit(int).result()")
    baselines = [read_usage(process)]
    execute_statement("barrier = threading.Barrier(2); [*pool.map(barrier.wait, [60, 60])]")
    assert process.num_threads() == 3
    assert find_growth(read_usage(process), baselines) == []
    execute_statement("leaked = ThreadPoolExecutor(2, 'update'); leaked.submit(int).result()")
    leaks = find_growth(read_usage(process), baselines)
    assert leaks == ["threads grew from 2 to 3, by ['update_0']"]


def test_measure_idle_usage_with_slow_release_reports_no_growth(interpreter):
    process, execute_statement = interpreter
    baselines = [read_usage(process)]
    execute_statement("file = open('/dev/zero')")
    release = threading.Timer(2, execute_statement, ["file.close()"])
    release.start()
    usage = measure_idle_usage(process, baselines, timeout_s=60)
    release.join(60)
    assert usage.file_descriptors == baselines[0].file_descriptors
