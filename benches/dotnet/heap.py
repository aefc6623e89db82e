"""Measures the time and memory of the retention analysis, on a real heap."""

import json
import os
import subprocess
import time

from apps import CpuApp
from ours import Fleetcap

OBJECT_COUNT = 10_000_000


def print_retention_cost(fleet: Fleetcap, major_version: int) -> None:
    app, directory = CpuApp(fleet, major_version, 0), fleet.root / "heap"
    app.run_workload(f"retain {OBJECT_COUNT}")
    options = ["--app", str(app.pid), "--for", "0s", "--yes", "--out", str(directory)]
    fleet.cli("capture", "dotnet-heap", "--on", "all", *options)
    app.close()
    started_at = time.monotonic()
    with subprocess.Popen([fleet.binaries / "fleetcap", "report", "--json", directory], stdout=subprocess.PIPE) as cli:
        assert cli.stdout
        largest = json.load(cli.stdout)["retention"][0]
        usage = os.wait4(cli.pid, 0)[2]
    print(
        f"  .NET {major_version}, {OBJECT_COUNT} objects: {time.monotonic() - started_at:.1f} s,"
        f" {usage.ru_maxrss / 1024:.0f} MiB; {largest['root']} retains {largest['retained_bytes'] / 1e6:.0f} MB",
        flush=True,
    )
