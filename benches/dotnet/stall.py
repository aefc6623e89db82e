"""Measures how long a rundown blocks the application's JIT compiler."""

from apps import CpuApp
from ours import Fleetcap
from profilers import FleetcapProfiler

METHOD_COUNT = 50_000


def print_rundown_stall(fleet: Fleetcap, major_version: int) -> None:
    app = CpuApp(fleet, major_version, 0)
    app.run_workload(f"compile {METHOD_COUNT}")
    baseline = app.run_workload("probe 2")
    app.start_workload("probe 4")
    profiler = FleetcapProfiler(fleet, "dotnet-cpu")
    profiler.start(app.pid, 0)
    stalls = app.read_results()
    profiler.stop()
    app.close()
    text = ", ".join(
        f"{name} {value / 1e6:.0f} ms ({baseline[name] / 1e6:.0f} ms untraced)" for name, value in stalls.items()
    )
    print(f"  .NET {major_version}, {METHOD_COUNT} methods, longest delay: {text}", flush=True)
