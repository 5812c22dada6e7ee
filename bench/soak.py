"""Checks that `memtrace monitor` stays small over ten healthy jobs and a stream of short-lived processes.

Each short-lived process matches the monitor's pattern, so those that last a few seconds get a watch.
"""

import argparse
import dataclasses
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

STEADY_JOBS = ["training"] * 3 + ["replay_buffer"] * 3 + ["epochs"] * 3 + ["workers"]
PROCESSES_A_MINUTE = 5000 / 30
MEAN_LIFE_SECONDS = 2.0
READ_EVERY_SECONDS = 5.0
MOST_BYTES = 300e6
MOST_CORE_SHARE = 0.05
# A figure is level if its median in the last sixth is no higher than this, against the fourth sixth.
LEVEL_FACTOR = 1.1
LEVEL_SLACK = 10


@dataclasses.dataclass
class Reading:
    seconds: float
    cpu_seconds: float
    levels: dict[str, float]


def read(address: str, seconds: float) -> Reading:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=30) as answer:
        page = answer.read().decode()

    def total(name: str) -> float:
        return sum(map(float, re.findall(rf"^{name}(?:\{{.*\}})? (\S+)$", page, re.MULTILINE)))

    levels = {
        "resident MB": total("process_resident_memory_bytes") / 1e6,
        "descriptors": total("process_open_fds"),
        "map entries": total("memtrace_map_entries"),
        "series": sum(not line.startswith("#") for line in page.splitlines()),
    }
    return Reading(seconds, total("process_cpu_seconds_total"), levels)


def read_log(path: Path) -> list[dict[str, object]]:
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]


def churn(address: str, seconds: float) -> tuple[list[Reading], int]:
    chance, start = random.Random(1), time.monotonic()
    readings: list[Reading] = []
    running: list[subprocess.Popen[bytes]] = []
    count = round(seconds / 60 * PROCESSES_A_MINUTE)
    for number in range(count):
        time.sleep(max(0.0, start + seconds * (number + 1) / count - time.monotonic()))
        running = [process for process in running if process.poll() is None]
        life = chance.expovariate(1 / MEAN_LIFE_SECONDS)
        running.append(subprocess.Popen(["soak_sleep", f"{life:.2f}"], executable="sleep"))
        if time.monotonic() - start >= len(readings) * READ_EVERY_SECONDS:
            readings.append(read(address, time.monotonic() - start))
    for process in running:
        process.wait()
    return readings, count


def judge(readings: Sequence[Reading], peak_bytes: int, log: Sequence[dict[str, object]]) -> list[str]:
    """Prints the figures, and returns what fell short."""
    sixths = [readings[len(readings) * part // 6 : len(readings) * (part + 1) // 6] for part in range(6)]
    faults = []
    print("| Median in each sixth |", " | ".join(map(str, range(1, 7))), "|\n" + "|---" * 7 + "|")
    for name in readings[0].levels:
        medians = [statistics.median(reading.levels[name] for reading in sixth) for sixth in sixths]
        print(f"| {name} |", " | ".join(f"{median:.0f}" for median in medians), "|")
        if medians[5] > medians[3] * LEVEL_FACTOR + LEVEL_SLACK:
            faults.append(f"{name} keep growing")
    shares = [(it[-1].cpu_seconds - it[0].cpu_seconds) / (it[-1].seconds - it[0].seconds) for it in sixths]
    print("| share of a core |", " | ".join(f"{share:.1%}" for share in shares), "|")
    share = readings[-1].cpu_seconds / readings[-1].seconds
    count = {event: sum(line["event"] == event for line in log) for event in {str(it["event"]) for it in log}}
    print(f"Peak {peak_bytes / 1e6:.0f} MB, {share:.1%} of a core in all. Log: {dict(sorted(count.items()))}")
    faults += [f"its peak is above {MOST_BYTES / 1e6:.0f} MB"] * (peak_bytes > MOST_BYTES)
    faults += [f"it took more than {MOST_CORE_SHARE:.0%} of a core"] * (share > MOST_CORE_SHARE)
    return faults + [str(line["message"]) for line in log if line["level"] != "info"]


def soak(memtrace: str, seconds: float, folder: Path, started: list[subprocess.Popen[bytes]]) -> list[str]:
    job, log = str(Path(__file__).with_name("soak_job.py")), folder / "log"
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    started += [subprocess.Popen([sys.executable, "-B", job, kind], env=environment) for kind in STEADY_JOBS]
    steady = {str(process.pid) for process in started}
    scope = ["--under", str(os.getpid()), "--command", r"soak_job\.py|^soak_sleep"]
    with log.open("w") as stderr:
        flags = ["--listen", "127.0.0.1:0", "--state-dir", str(folder / "state"), *scope]
        monitor = subprocess.Popen([memtrace, "monitor", *flags], stderr=stderr)
    started.append(monitor)
    while not log.read_text().endswith("\n"):
        time.sleep(0.1)
    if not log.read_text().startswith("{"):
        return [log.read_text()]
    readings, count = churn(str(read_log(log)[0]["listen"]), seconds)
    status = Path(f"/proc/{monitor.pid}/status").read_text()
    peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    monitor.terminate()
    monitor.wait()
    print(f"{count} short-lived processes and {len(steady)} steady jobs in {seconds / 60:.0f} minutes")
    faults = judge(readings, peak_bytes, read_log(log))
    for pid in steady:
        recordings = list((folder / "state").glob(f"pid-{pid}-*.db"))
        command = [memtrace, "report", "--format", "json", *map(str, recordings)]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        if report["too_short"] or any(finding["verdict"] == "leak" for finding in report["findings"]):
            faults.append(f"{report['processes'][0]['command']} has no verdict, or a leak")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="cargo xtask soak", description=__doc__)
    parser.add_argument("--memtrace", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--minutes", type=float, default=30, help="2 or more")
    arguments = parser.parse_args()
    if arguments.minutes < 2:
        parser.error("--minutes must be 2 or more")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            faults = soak(arguments.memtrace, 60 * arguments.minutes, Path(folder), started)
        finally:
            for process in started:
                process.kill()
                process.wait()
    print("\n".join(f"FAILED: {fault}" for fault in faults) or "Passed.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
