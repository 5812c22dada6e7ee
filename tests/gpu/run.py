"""Checks memtrace on a real GPU, against PyTorch's own figures.

Run it as root, with a Python that has PyTorch 2.1 or later.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = Path(__file__).with_name("job.py")
KIB, MIB = 1 << 10, 1 << 20
BUDGET = 0.05
RATE_TOLERANCE = 0.1
SETTLING_SECONDS = 3


class Failure(Exception):
    pass


def expect(holds, problem):
    if not holds:
        raise Failure(problem)


def expect_near(what, reported, true, tolerance):
    expect(reported is not None and abs(reported - true) <= tolerance, f"{what} is {reported}, not {true}")


def site(mark):
    lines = enumerate(JOB.read_text().splitlines(), 1)
    return next(f"{JOB.name}:{number}" for number, line in lines if line.endswith(f"# {mark}"))


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Job:
    def __init__(self, process):
        self.process = process
        self.start = self.listen()

    def listen(self):
        line = self.process.stdout.readline()
        expect(line, "the job has died; its error is above")
        return json.loads(line)

    def proceed(self):
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"\n")

    def ask(self):
        self.proceed()
        return self.listen()


class Bench:
    """Starts the jobs and memtrace for one case, and keeps memtrace's output under that case's name."""

    def __init__(self, name, arguments):
        self.name, self.memtrace, self.seconds = name, arguments.memtrace, arguments.seconds
        self.json, self.text = (arguments.out / f"{name}.{suffix}" for suffix in ("json", "txt"))

    @contextlib.contextmanager
    def job(self, cache_settings=""):
        variables = {key: value for key, value in os.environ.items() if not key.endswith("_ALLOC_CONF")}
        if cache_settings:
            variables["PYTORCH_CUDA_ALLOC_CONF"] = cache_settings
        command = [sys.executable, str(JOB), self.name]
        with started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
            yield Job(process)

    @contextlib.contextmanager
    def tracing(self, job):
        command = [self.memtrace, "attach", str(job.process.pid), "--json", str(self.json)]
        with self.text.open("w") as text, started(command, stdout=text, stderr=text) as tracer:
            while "watching" not in self.text.read_text():
                expect(tracer.poll() is None, f"memtrace did not start: {self.text.read_text()}")
                time.sleep(0.05)
            yield
            tracer.send_signal(signal.SIGINT)
            expect(tracer.wait() == 0, f"memtrace has failed: {self.text.read_text()}")

    def watch(self, cache_settings="", share=1.0):
        """Returns the report, and the job's figures at the start, halfway and at the end."""
        with self.job(cache_settings) as job:
            states = [job.start]
            with self.tracing(job):
                job.proceed()
                for _ in range(2):
                    time.sleep(self.seconds * share / 2)
                    states.append(job.ask())
            # It must outlive the watch.
            job.ask()
        return json.loads(self.json.read_text()), states


def serious(report):
    """CUDA's own libraries may grow the heap, which is not what is tested here."""
    expect(not report["too_short"], "the watch was too short; raise --seconds")
    findings = (it for it in report["findings"] if it["memory"] in ("gpu", "pinned"))
    return [it for it in findings if it["verdict"] in ("leak", "pool_growth", "unexplained")]


def only_finding(report, verdict, memory, at):
    found = [(it["verdict"], it["memory"], it["site"]) for it in serious(report)]
    expect(found == [(verdict, memory, at)], f"found {found}, not one {verdict} of {memory} at {at}")
    return serious(report)[0]


def only_device(report):
    expect([it["device"] for it in report["devices"]] == [0], f"the devices are {report['devices']}")
    return report["devices"][0]


def rate(states, figure):
    _, middle, end = states
    return (end[figure] - middle[figure]) / (end["step"] - middle["step"])


def check_totals(report, states):
    """The last step that was probed lies in the later half of the watch."""
    device = only_device(report)
    for figure in ("allocated", "reserved"):
        low, high = sorted(state[figure] for state in states[1:])
        slack = (high - low) / 10 + MIB
        expect_near(figure, device[f"{figure}_bytes"], (low + high) / 2, (high - low) / 2 + slack)
    expect(device["outside_cache_bytes"] <= 2 * MIB, "the cache's segments were counted beside its tensors")
    expect(device["card"] and device["seconds_left"], "there is no forecast; does nvidia-smi work?")


def check_rate(finding, true):
    expect_near("the rate", finding["bytes_per_step"], true, RATE_TOLERANCE * true)
    return f"{finding['bytes_per_step']:.0f} bytes a step at {finding['site']}; the job keeps {true:.0f}"


def healthy(bench):
    report, _ = bench.watch()
    expect(not serious(report) and not report["out_of_memory"], f"a false alarm: {serious(report)}")
    expect(only_device(report)["history"], "no step of the cache was seen")
    return f"no alarm in {report['steps']['count']} steps"


def kept_tensor(bench, cache_settings=""):
    report, states = bench.watch(cache_settings)
    leak = only_finding(report, "leak", "gpu", site(bench.name))
    check_totals(report, states)
    return check_rate(leak, rate(states, "allocated"))


def expandable_segments(bench):
    return kept_tensor(bench, "expandable_segments:True")


def cache_growth(bench):
    report, states = bench.watch()
    expect(rate(states, "allocated") == 0, "the job's tensors are not level")
    growth = only_finding(report, "pool_growth", "gpu", None)
    check_totals(report, states)
    true = rate(states, "reserved")
    # It grows in stairs, and ever faster.
    expect_near("the rate", growth["bytes_per_step"], true, 3 * RATE_TOLERANCE * true)
    return f"the reserve gains {growth['bytes_per_step']:.0f} bytes a step; PyTorch says {true:.0f}"


def pinned_memory(bench):
    report, _ = bench.watch()
    return check_rate(only_finding(report, "leak", "pinned", site("pinned_memory")), 64 * KIB)


def out_of_memory(bench):
    report, (start, _, end) = bench.watch(share=0.2)
    expect(len(end["refusals"]) == len(report["out_of_memory"]) == 1, f"not once: {report['out_of_memory']}")
    (true,), (refusal,) = end["refusals"], report["out_of_memory"]
    for figure, value in true.items():
        expect_near(figure, refusal[f"{figure}_bytes"], value, 0)
    expect(refusal["site"] == site("out_of_memory"), f"it was refused at {refusal['site']}")
    expect(bench.text.read_text().count("OUT OF MEMORY") == 2, "it is not told at once, and in the report")
    if refusal["partial"]:
        return f"{true['requested']} bytes refused, between bursts"
    holders = [(it["site"], it["bytes"]) for it in refusal["holders"]]
    expect(holders[:1] == [(site("holder"), 256 * MIB)], f"the holders are {holders}")
    expect_near("what predates the attach", refusal["before_attach_bytes"], start["allocated"], MIB)
    return f"{true['requested']} bytes refused, and the largest holder named"


def speed(bench):
    """Stretches with and without memtrace take turns, so that drift hits both."""

    def step_seconds(share):
        first = job.ask()
        time.sleep(bench.seconds * share)
        last = job.ask()
        return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])

    with bench.job() as job:
        job.proceed()
        time.sleep(SETTLING_SECONDS)
        alone, traced = [step_seconds(0.15)], []
        for _ in range(3):
            with bench.tracing(job):
                traced.append(step_seconds(0.5))
            alone.append(step_seconds(0.15))
    report, usual = json.loads(bench.json.read_text()), statistics.fmean(alone)
    expect(only_device(report)["history"], "no step of the cache was seen")
    slowdown, noise = statistics.fmean(traced) / usual, statistics.stdev(alone) / usual
    estimate = 1 + report["quality"]["estimated_overhead"]
    result = f"{usual * 1e3:.1f} ms a step, slowed {slowdown:.3f}x ±{noise:.3f} (estimated: {estimate:.3f}x)"
    expect(noise <= BUDGET / 2, f"the machine is too noisy to tell: {result}")
    expect(slowdown <= 1 + BUDGET + 2 * noise, result)
    return result


CASES = {
    "healthy": healthy,
    "kept_tensor": kept_tensor,
    "reference_cycle": kept_tensor,
    "cache_growth": cache_growth,
    "expandable_segments": expandable_segments,
    "pinned_memory": pinned_memory,
    "out_of_memory": out_of_memory,
    "speed": speed,
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memtrace", help="the path of the binary")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--seconds", type=float, default=30, help="the length of a watch (default 30)")
    parser.add_argument("--out", type=Path, help="where the reports go (default: a new temporary folder)")
    arguments = parser.parse_args()
    if not os.access(arguments.memtrace, os.X_OK):
        parser.error(f"{arguments.memtrace} is no program; docs/gpu.md says how to build it")
    arguments.memtrace = os.path.abspath(arguments.memtrace)
    arguments.out = arguments.out or Path(tempfile.mkdtemp(prefix="memtrace-gpu-"))
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def main():
    arguments = parse_arguments()
    if subprocess.run([arguments.memtrace, "doctor"]).returncode != 0:
        sys.exit("memtrace cannot trace here; see above.")
    try:
        with Bench("speed", arguments).job() as job:
            print(f"PyTorch {job.start['torch']} on {job.start['gpu']}", flush=True)
    except Failure:
        sys.exit(f"{sys.executable} cannot train on a GPU; see above.")
    failed = 0
    for name in arguments.only:
        try:
            print(f"pass {name}: {CASES[name](Bench(name, arguments))}", flush=True)
        except Failure as failure:
            failed += 1
            print(f"FAIL {name}: {failure}", flush=True)
    print(
        f"{len(arguments.only) - failed} of {len(arguments.only)} passed. The reports are in {arguments.out}."
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
