"""Compares each method's share of a profile with its thread CPU time, and checks stack depth."""

import time

from apps import App, CpuApp
from ours import Fleetcap
from profilers import FleetcapProfiler

# A complete stack has one of these frames: glibc's entry points of a thread and of a process.
ENTRY_FRAMES = ("start_thread", "clone", "_start", "[libc.so.6]")


def print_share_errors(fleet: Fleetcap, app: CpuApp, recipe: str, workload: str) -> None:
    profiler = FleetcapProfiler(fleet, recipe)
    profiler.start(app.pid, 0)
    nanoseconds = app.run_workload(workload)
    profiler.stop()
    report = fleet.cli("report", profiler.job)
    totals = {function["name"].removeprefix("CpuWorkloads."): function["total"] for function in report["functions"]}
    weight = sum(totals.get(method, 0) for method in nanoseconds)
    errors = {
        method: 100 * (totals.get(method, 0) / weight - value / sum(nanoseconds.values()))
        for method, value in sorted(nanoseconds.items())
    }
    blocked_percent = 100 * sum(totals.get(method, 0) for method in ("BlockInPoll", "BlockOnLock")) / weight
    text = ", ".join(f"{method} {error:+.1f}" for method, error in errors.items())
    print(
        f"  {recipe}, {workload.split()[0]}, {weight} samples: {text}; blocked threads {blocked_percent:.1f}",
        flush=True,
    )


def print_complete_stacks(fleet: Fleetcap, app: App, seconds: float) -> None:
    profiler = FleetcapProfiler(fleet, "dotnet-cpu --set rate=999")
    profiler.start(app.pid, seconds)
    time.sleep(seconds)
    profiler.stop()
    fleet.run(fleet.binaries / "fleetcap", "report", profiler.job, "--export", "stacks.folded")
    lines = (fleet.root / "stacks.folded").read_text().splitlines()
    stacks = [(stack.split(";")[0], int(count)) for stack, count in (line.rsplit(" ", 1) for line in lines)]
    total = sum(count for _, count in stacks)
    complete = sum(count for root, count in stacks if any(name in root for name in ENTRY_FRAMES))
    print(f"  {100 * complete / total:.1f}% of {total} stacks reach the thread's entry", flush=True)
