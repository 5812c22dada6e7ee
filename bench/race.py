"""Measures what a tracer costs a job, on a machine whose cores are few and noisy.

Two copies of the job run side by side and trade cores ten times a second, so that drift hits both.
One is traced. The slowdown is the ratio of their speeds then, over the same ratio before.
"""

import contextlib
import dataclasses
import itertools
import os
import signal
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

TURN_SECONDS = 0.1
WARM_UP_STEPS = 20
PATIENCE_SECONDS = 120


class BenchmarkError(Exception):
    """A job or a tracer did not do its part."""


@dataclasses.dataclass
class Cost:
    slowdown: float
    longest_delay_seconds: float
    twins_longest_delay_seconds: float
    tracer_core_share: float
    tracer_peak_bytes: int


class Job:
    """A process that prints a line at each step."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **variables}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        self.times: list[float] = []
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdin and self.process.stdout
        # The C jobs wait for a line before their first step.
        os.write(self.process.stdin.fileno(), b"\n")
        for _ in self.process.stdout:
            self.times.append(time.monotonic())

    def warm_up(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(self.times) < WARM_UP_STEPS:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError("the job did not start")
            time.sleep(TURN_SECONDS)

    def step_seconds(self, since: float) -> list[float]:
        steps = [end - start for start, end in itertools.pairwise(list(self.times)) if start >= since]
        if not steps or self.process.poll() is not None:
            raise BenchmarkError("the job died or froze")
        return steps


@contextlib.contextmanager
def started(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Job]:
    job = Job(command, variables)
    try:
        yield job
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.wait()


def run_side_by_side(traced: Job, twin: Job, seconds: float) -> tuple[list[float], list[float]]:
    """Returns the lengths of both jobs' steps."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    start = time.monotonic()
    while time.monotonic() < start + seconds:
        cores.reverse()
        for job, core in zip((traced, twin), cores, strict=True):
            os.sched_setaffinity(job.process.pid, {core})
        time.sleep(TURN_SECONDS)
    return traced.step_seconds(start), twin.step_seconds(start)


def measure(
    command: Sequence[str],
    tracer_of: Callable[[int], list[str]],
    seconds: float,
    variables: Mapping[str, str],
) -> Cost:
    """`variables` are for the traced copy only."""
    with started(command, variables) as traced, started(command, {}) as twin:
        traced.warm_up()
        twin.warm_up()
        before = run_side_by_side(traced, twin, min(seconds / 3, 20))
        quiet = subprocess.DEVNULL
        words = tracer_of(traced.process.pid)
        tracer = subprocess.Popen(words, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
        try:
            during = run_side_by_side(traced, twin, seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tracer.pid, signal.SIGTERM)
        _, status, usage = os.wait4(tracer.pid, 0)
    if os.WIFEXITED(status) and os.WEXITSTATUS(status) not in (0, 128 + signal.SIGTERM):
        raise BenchmarkError(f"{words[0]} ended with status {os.WEXITSTATUS(status)}")

    def ratio(steps: tuple[list[float], list[float]]) -> float:
        return statistics.fmean(steps[0]) / statistics.fmean(steps[1])

    return Cost(
        slowdown=ratio(during) / ratio(before),
        longest_delay_seconds=max(during[0]) - statistics.median(before[0]),
        twins_longest_delay_seconds=max(during[1]) - statistics.median(before[1]),
        tracer_core_share=(usage.ru_utime + usage.ru_stime) / seconds,
        tracer_peak_bytes=usage.ru_maxrss * 1024,
    )
