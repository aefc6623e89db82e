"""Compares the CPU time of `fleetcap report` with that of TraceEvent, in a warm process."""

import json
import resource
import time
from pathlib import Path

from apps import REPOSITORY, TOOLS, App, compile_program
from ours import Fleetcap
from profilers import FleetcapProfiler

LIBRARIES = [
    TOOLS / f"dotnet-monitor/libexec/dotnet-monitor/Microsoft.Diagnostics.{name}.dll"
    for name in ("Tracing.TraceEvent", "FastSerialization")
]
RUN_COUNT = 10


def record_trace(fleet: Fleetcap, app: App, seconds: float) -> Path:
    profiler = FleetcapProfiler(fleet, "dotnet-triage --set sampler=eventpipe")
    profiler.start(app.pid, seconds)
    time.sleep(seconds)
    profiler.stop()
    return next((fleet.root / "controller/artifacts" / profiler.job).rglob("*.nettrace"))


def measure_report(fleet: Fleetcap, trace: Path) -> tuple[float, int]:
    """Returns the CPU seconds of the whole process, and its count of events."""
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = fleet.run(fleet.binaries / "fleetcap", "report", "--json", trace)
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime, json.loads(output)["events"]


def print_reading_speed(fleet: Fleetcap, traces: list[Path]) -> None:
    reader = compile_program(fleet, REPOSITORY / "benches/apps/TimeTraceEvent.cs", 10, LIBRARIES)
    for trace in traces:
        # Tiered compilation gives the library its fastest code.
        output = fleet.run("env", "-C", fleet.root, "DOTNET_TieredCompilation=1", *reader, trace)
        count_text, counting_seconds, naming_seconds = output.split()
        seconds, event_count = min(measure_report(fleet, trace) for _ in range(RUN_COUNT))
        if event_count != int(count_text):
            raise RuntimeError(f"{trace} has {count_text} events for TraceEvent, and {event_count} for fleetcap")
        print(
            f"  {trace.name}, {trace.stat().st_size / 1e6:.1f} MB, {event_count} events:",
            f"fleetcap {seconds * 1e3:.0f} ms; TraceEvent {float(naming_seconds) * 1e3:.0f} ms with stacks,",
            f"{float(counting_seconds) * 1e3:.0f} ms to count",
            flush=True,
        )
