"""A timed fuzzing run, in a worker process that is restarted after a crash or a hang."""

import multiprocessing
import os
import resource
import time
import traceback
from collections import Counter
from itertools import count
from multiprocessing.connection import Connection

import click

from bench.fuzz.cases import open_cases

_TIMEOUT_S = 60
_MAX_MEMORY_BYTES = 2 * 2**30


def run_worker(parser: str, first_seed: int, deadline: float, results: Connection) -> None:
    """Send each input's verdict and CPU seconds."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    with open_cases(parser) as is_accepted:
        for seed in count(first_seed):
            started = time.process_time()
            try:
                verdict = "accepted" if is_accepted(seed) else "refused"
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                verdict = f"{type(error).__name__} in {frame.name}: {str(error)[:100]!r}"
            results.send((verdict, time.process_time() - started))
            if time.time() > deadline:
                return


def fuzz_parser(parser: str, first_seed: int, minutes: float) -> dict[str, object]:
    context = multiprocessing.get_context("spawn")
    started, cpu_before = time.time(), sum(os.times()[2:4])
    deadline, seed = started + 60 * minutes, first_seed
    counts, faults, slowest = Counter[str](), dict[int, str](), (0.0, first_seed)
    while time.time() < deadline:
        results, worker_end = context.Pipe(duplex=False)
        worker = context.Process(target=run_worker, args=(parser, seed, deadline, worker_end))
        worker.start()
        worker_end.close()
        while not results.closed:
            try:
                verdict, seconds = results.recv() if results.poll(_TIMEOUT_S) else ("hang", 0)
            except EOFError:
                worker.join()
                if not worker.exitcode:
                    break
                verdict, seconds = "crash", 0
            if verdict in ("hang", "crash"):
                worker.kill()
                results.close()
            if verdict not in ("accepted", "refused"):
                faults[seed] = verdict
                click.echo(f"Input {seed}: {verdict}", err=True)
            counts[verdict] += 1
            slowest = max(slowest, (seconds, seed))
            seed += 1
        worker.join()
    return {
        "minutes": round((time.time() - started) / 60, 1),
        "cpu_seconds": round(sum(os.times()[2:4]) - cpu_before),
        "first_input": first_seed,
        "inputs": seed - first_seed,
        "accepted": counts["accepted"],
        "refused": counts["refused"],
        "slowest_input": slowest[1],
        "slowest_cpu_ms": round(1000 * slowest[0]),
        "faults": faults,
    }
