"""Measures the accuracy and the cost of .NET profiling, beside dotnet-monitor and perf."""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

from accuracy import print_complete_stacks, print_share_errors
from apps import App, CpuApp, MvcApp
from heap import print_retention_cost
from ours import Fleetcap
from overhead import print_overhead
from profilers import FleetcapProfiler, MonitorProfiler, PerfProfiler, Profiler
from reading import print_reading_speed, record_trace
from stall import print_rundown_stall

# The profilers of each overhead scenario.
SCENARIOS = {
    "cpu-bound": ["dotnet-cpu", "recorder dotnet-cpu", "perf"],
    "idle-threads": ["dotnet-cpu", "dotnet-monitor", "perf"],
    "mvc": ["dotnet-cpu", "recorder dotnet-cpu", "diagnose", "dotnet-triage", "dotnet-monitor", "perf"],
    "mvc-ping": ["diagnose"],
    "mvc-exceptions": ["diagnose"],
}
# The request path and the pipeline depth.
MVC_LOADS = {"mvc": ("/catalog/tag3", 1), "mvc-ping": ("/ping", 32), "mvc-exceptions": ("/fail", 1)}
PARTS = ["accuracy", "stall", "heap", "reading", *SCENARIOS]
ENVIRONMENT = {
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
    "DOTNET_LTTNG": "0",
    # Otherwise idle threads spin, and that CPU time hides the overhead.
    "DOTNET_ThreadPool_UnfairSemaphoreSpinLimit": "0",
    # Otherwise methods are compiled again during the measurement.
    "DOTNET_TieredCompilation": "0",
}


def start_app(fleet: Fleetcap, scenario: str, major_version: int) -> App:
    if scenario in MVC_LOADS:
        return MvcApp(fleet, major_version, *MVC_LOADS[scenario])
    app = CpuApp(fleet, major_version, 100 if scenario == "idle-threads" else 0)
    app.start_workload("loop 0")
    return app


def measure_accuracy(fleet: Fleetcap, major_version: int, is_quick: bool) -> None:
    print(f"\n.NET {major_version}: each method's share minus its share of thread CPU time, in points")
    recipe, seconds = ("dotnet-cpu --set rate=499", 5) if is_quick else ("dotnet-cpu", 25)
    app = CpuApp(fleet, major_version, 3)
    for workload in ("mixed", "short-threads"):
        print_share_errors(fleet, app, recipe, f"{workload} {seconds}")
    for workload in ("mixed", "separate"):
        print_share_errors(fleet, app, "dotnet-cpu --set sampler=eventpipe", f"{workload} 4")
    app.close()
    with closing(start_app(fleet, "mvc", major_version)) as server:
        time.sleep(2)
        print_complete_stacks(fleet, server, 3)


def create_profiler(fleet: Fleetcap, name: str) -> Profiler:
    if name == "dotnet-monitor":
        return MonitorProfiler(fleet)
    return PerfProfiler(fleet) if name == "perf" else FleetcapProfiler(fleet, name)


def measure_overhead(fleet: Fleetcap, scenario: str, options: argparse.Namespace) -> None:
    profilers = [create_profiler(fleet, name) for name in options.profiler or SCENARIOS[scenario]]
    apps = [start_app(fleet, scenario, options.runtime) for _ in range(2)]
    time.sleep(4 if scenario in MVC_LOADS else 1)
    if scenario != "idle-threads":
        # A VM's cores can differ in speed by a fifth, so both apps run on the same one.
        for app in apps:
            for task in Path(f"/proc/{app.pid}/task").iterdir():
                os.sched_setaffinity(int(task.name), {min(os.sched_getaffinity(0))})
    seconds = options.seconds or (4 if options.quick else 15)
    print_overhead(
        f".NET {options.runtime}, {scenario}", apps, profilers, options.pairs or (1 if options.quick else 3), seconds
    )
    for app in apps:
        app.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--profiler", action="append", help="replaces each scenario's profilers")
    parser.add_argument("--runtime", type=int, choices=[8, 10], default=10)
    parser.add_argument("--seconds", type=float, help="the length of an overhead round")
    parser.add_argument("--pairs", type=int, help="the number of pairs of overhead rounds")
    parser.add_argument("--trace", type=Path, action="append", default=[], help="a further .nettrace file to read")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, closing(Fleetcap(Path(directory), 1)) as fleet:
        # The worker may capture only the benchmark's apps.
        fleet.environment |= ENVIRONMENT | {"TMPDIR": directory, "FLEETCAP_APPS": '["CpuWorkloads", "MvcServer"]'}
        fleet.start()
        for part in options.only or PARTS:
            if part == "accuracy":
                measure_accuracy(fleet, options.runtime, options.quick)
            elif part == "stall":
                print("\nRundown")
                print_rundown_stall(fleet, options.runtime)
            elif part == "heap":
                print("\nHeap retention")
                print_retention_cost(fleet, options.runtime)
            elif part == "reading":
                print("\nReading .nettrace files")
                with closing(start_app(fleet, "mvc", options.runtime)) as server:
                    trace = record_trace(fleet, server, 10)
                print_reading_speed(fleet, [trace, *map(Path.resolve, options.trace)])
            else:
                measure_overhead(fleet, part, options)


if __name__ == "__main__":
    main()
