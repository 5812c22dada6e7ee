"""Measures the search for holders in targets of 1 GB: its time, memtrace's memory, and what the target gains.

Each target stops stepping before the watch ends, so that whatever it gains is the search's doing.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from holders_job import BALLASTS

MOST_SECONDS = 10.0
MOST_BYTES = 200e6


def kilobytes(path: str, field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def footprint(pid: int) -> tuple[int, int]:
    """Its resident and its private bytes."""
    rollup = f"/proc/{pid}/smaps_rollup"
    # A library's clean pages turn private whenever the last other process that maps them ends.
    return kilobytes(rollup, "Rss") * 1024, kilobytes(rollup, "Private_Dirty") * 1024


def measure(memtrace: str, ballast: str, report: Path) -> bool:
    command = [sys.executable, str(Path(__file__).with_name("holders_job.py")), ballast]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdin and job.stdout
        pid = int(job.stdout.readline())
        attach = [memtrace, "attach", str(pid), "--overhead", "full", "--step-on", r"output:^step (\d+)"]
        attach += ["--duration", "1h", "--json", str(report)]
        with subprocess.Popen(attach, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as tracer:
            assert tracer.stderr
            tracer.stderr.readline()
            print(file=job.stdin, flush=True)
            next(line for line in job.stdout if line == "done\n")
            tracer.send_signal(signal.SIGINT)
            next(line for line in tracer.stderr if "looking for what holds" in line)
            began, before, peak = time.monotonic(), footprint(pid), 0
            while tracer.poll() is None:
                peak = max(peak, kilobytes(f"/proc/{tracer.pid}/status", "VmHWM") * 1024)
                time.sleep(0.01)
            seconds, after = time.monotonic() - began, footprint(pid)
    held_by = json.loads(report.read_text())["findings"][0]["held_by"] or ["nothing known"]
    gained = [now - then for now, then in zip(after, before, strict=True)]
    print(f"| {ballast} | {before[0] / 1e9:.2f} GB | {seconds:.1f} s | {peak / 1e6:.0f} MB ", end="")
    print(f"| {gained[0]} B, {gained[1]} B | {held_by[-1]} |", flush=True)
    return seconds < MOST_SECONDS and peak < MOST_BYTES and max(gained) <= 0 and "history" in held_by[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memtrace", required=True)
    parser.add_argument("--only", choices=BALLASTS)
    args = parser.parse_args()
    print("| Target | Resident | Search | memtrace's peak | Resident and private bytes gained | Holder |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        names = [args.only] if args.only else BALLASTS
        passed = [measure(args.memtrace, name, Path(folder) / "report.json") for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
