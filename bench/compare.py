"""Prints a table of what memtrace and other tracers cost the same jobs."""

import argparse
import dataclasses
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import race

PROGRAMS = Path(__file__).resolve().parents[1] / "tests" / "programs"
LIBC = Path("/lib/x86_64-linux-gnu/libc.so.6")
SCALES = {
    "1M blocks": "live=1000000",
    "10M blocks": "live=10000000",
    "8K stacks": "stack_bits=13",
    "131K stacks": "stack_bits=17",
    "10 processes": "processes=10",
    "100 processes": "processes=100",
}


@dataclasses.dataclass
class Row:
    job: str
    command: list[str]
    tracer: str
    tracer_of: Callable[[int], list[str]]
    variables: dict[str, str] = dataclasses.field(default_factory=dict)


def memleak_script(libc: Path) -> str:
    """The probes that bcc's memleak sets, and the work that it does in them."""
    sizes = {"malloc": "arg0", "calloc": "arg0 * arg1", "realloc": "arg1", "posix_memalign": "arg2"}
    keep = "@blocks[{}] = @size[tid]; @stacks[{}] = ustack(127); delete(@size[tid]);"
    probes = [f"uprobe:{libc}:free {{ delete(@blocks[arg0]); delete(@stacks[arg0]); }}"]
    for function, size in sizes.items():
        is_stored = function == "posix_memalign"
        block, remember = ("*uptr(@to[tid])", "@to[tid] = (uint64 *)arg0;") if is_stored else ("retval", "")
        probes.append(f"uprobe:{libc}:{function} {{ @size[tid] = {size}; {remember} }}")
        probes.append(
            f"uretprobe:{libc}:{function} {{ $block = (uint64){block}; {keep.format('$block', '$block')} }}"
        )
    return "\n".join(probes)


def with_tensors_on_gpu(folder: Path) -> list[str]:
    """Preloads a test double of the CUDA cache, which reports each CPU tensor to the real libc10's hook."""
    torch = Path(sysconfig.get_path("purelib")) / "torch" / "lib"
    double = folder / "site-packages" / "torch" / "libc10_cuda_double.so"
    double.parent.mkdir(parents=True)
    flags = ["-O2", "-shared", "-fPIC", f"-L{torch}", "-lc10", f"-Wl,-rpath,{torch}"]
    subprocess.run(["c++", PROGRAMS / "cpu_cache_double.cpp", *flags, "-o", double], check=True)
    return ["env", f"LD_PRELOAD={double}"]


def rows(memtrace: str, folder: Path) -> Iterator[Row]:
    def attach(*flags: str) -> Callable[[int], list[str]]:
        return lambda pid: [memtrace, "attach", str(pid), "--json", str(folder / "report.json"), *flags]

    def memray(pid: int) -> list[str]:
        return [
            sys.executable,
            "-m",
            "memray",
            "attach",
            "--native",
            "-f",
            "-o",
            str(folder / "memray"),
            str(pid),
        ]

    def heaptrack(pid: int) -> list[str]:
        return ["heaptrack", "-o", str(folder / "heaptrack"), "-p", str(pid)]

    # bpftrace may probe every process that maps a library, so its job gets a C library of its own.
    libc = Path(shutil.copy(LIBC, folder))
    bpftrace = ["bpftrace", "-e", memleak_script(libc)]
    for model in ("mlp", "transformer"):
        train = [sys.executable, str(PROGRAMS / "train.py"), "--model", model, "--steps", "0"]
        yield Row(model, train, "none", lambda _: ["sleep", "inf"])
        for budget in ("5%", "1%"):
            yield Row(model, train, f"memtrace {budget}", attach("--overhead", budget))
            yield Row(
                f"{model} --leak", [*train, "--leak"], f"memtrace {budget}", attach("--overhead", budget)
            )
        yield Row(model, train, "memtrace full", attach("--overhead", "full"))
        yield Row(model, train, "memray attach", memray)
        yield Row(model, train, "heaptrack", heaptrack)
        yield Row(model, train, "memleak's probes", lambda _: bpftrace, {"LD_LIBRARY_PATH": str(folder)})
    preload = with_tensors_on_gpu(folder)
    for model, budget in (("mlp", "5%"), ("mlp", "1%"), ("mlp", "full"), ("transformer", "5%")):
        train = [
            *preload,
            sys.executable,
            str(PROGRAMS / "train.py"),
            "--model",
            model,
            "--steps",
            "0",
            "--leak",
        ]
        yield Row(f"{model} --leak, cache double", train, f"memtrace {budget}", attach("--overhead", budget))
    churn = str(folder / "churn")
    flags = ["-O2", "-g", "-w", "-fno-builtin", "-fno-optimize-sibling-calls", "-fno-ipa-icf"]
    subprocess.run(["cc", *flags, "-o", churn, PROGRAMS / "churn.c"], check=True)
    for name, size in SCALES.items():
        command = [churn, "leak", "pause=0", "spin=5000", size]
        yield Row(name, command, "memtrace 5%", attach("--step-on", r"output:^step (\d+)"))


def named_leak(report: Path) -> str:
    if not report.exists():
        return ""
    findings = json.loads(report.read_text())["findings"]
    report.unlink()
    sites = (finding["site"] or "no line yet" for finding in findings if finding["verdict"] == "leak")
    return str(next(sites, "none"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    parser.add_argument("--memtrace", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, default=30, help="how long each tracer stays")
    parser.add_argument("--only", default="", help="a regex for the rows, as in 'mlp --leak, memtrace 5%%'")
    arguments = parser.parse_args()
    print("| Job | Tracer | Slowdown | Longest delay (twin's) | Tracer's CPU | Its peak | Leak named |")
    print("|---" * 7 + "|")
    has_failed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for row in rows(arguments.memtrace, folder):
            if not re.search(arguments.only, f"{row.job}, {row.tracer}"):
                continue
            try:
                cost = race.measure(row.command, row.tracer_of, arguments.seconds, row.variables)
            except race.BenchmarkError as error:
                has_failed = True
                print(f"| {row.job} | {row.tracer} | {error} |", flush=True)
                continue
            delays = (
                f"{cost.longest_delay_seconds * 1e3:.0f} ms ({cost.twins_longest_delay_seconds * 1e3:.0f})"
            )
            own = f"{cost.tracer_core_share:.1%} | {cost.tracer_peak_bytes / 1e6:.0f} MB"
            leak = named_leak(folder / "report.json")
            print(
                f"| {row.job} | {row.tracer} | {cost.slowdown:.3f}x | {delays} | {own} | {leak} |", flush=True
            )
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
