"""Times the transfer of a real .NET dump over 1 Gbit/s, and `diagnose` on a large fleet."""

import argparse
import filecmp
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from apps import CpuApp, MvcApp
from fleet import LARGE, show, timed
from ours import ENROLMENT, Fleetcap
from peers import Ssh
from scale import REAL_WORKERS, Swarm

RETAINED_OBJECT_COUNT = 10_000_000
ROUND_COUNT = 3
LOOPBACK_ROOT = ["dev", "lo", "root"]
TOKEN_BUCKET = ["tbf", "rate", "1gbit", "burst", "1mb", "latency", "20ms"]


class DumpFleet(Fleetcap):
    def start_hosts(self) -> None:
        self.start_worker("h0", ENROLMENT + 'allow = ["dotnet-dump", "transfer"]')


def measure_median(operation: Callable[[], object]) -> float:
    return statistics.median(timed(operation) for _ in range(ROUND_COUNT))


def create_dump(fleet: Fleetcap) -> Path:
    app = CpuApp(fleet, 10, 0)
    app.run_workload(f"retain {RETAINED_OBJECT_COUNT}")
    fleet.capture("dotnet-dump", "all", "--app", str(app.pid), "--out", "dump")
    app.close()
    dump = max((fleet.root / "dump").rglob("*"), key=lambda path: path.stat().st_size)
    return dump.rename(fleet.root / "h0" / LARGE)


def compare_dump_transfers() -> None:
    """Limits the loopback interface, which `scripts/bench` has put in a private network namespace."""
    with (
        tempfile.TemporaryDirectory() as root,
        tempfile.TemporaryDirectory() as ssh_root,
        closing(DumpFleet(Path(root), 1)) as fleet,
        closing(Ssh(Path(ssh_root), 1)) as ssh,
    ):
        fleet.start()
        ssh.start()
        dump = create_dump(fleet)
        show("The dump, MB", dump.stat().st_size / 1e6)
        subprocess.run(["tc", "qdisc", "add", *LOOPBACK_ROOT, *TOKEN_BUCKET], check=True)
        show("fleetcap, s", measure_median(partial(fleet.capture, "transfer", "all")))
        copies = [fleet.copy_of("h0", LARGE)]
        for name, compression in (("scp", "no"), ("scp -C", "yes")):
            copies.append(ssh.root / f"copy-{compression}")
            # A shared connection would ignore the compression option.
            options = ["-F", "ssh.conf", "-o", "ControlPath=none", "-o", f"Compression={compression}"]
            show(f"{name}, s", measure_median(partial(ssh.run, "scp", *options, f"h0:{dump}", copies[-1])))
        subprocess.run(["tc", "qdisc", "del", *LOOPBACK_ROOT], check=True)
        if not all(filecmp.cmp(dump, copy, shallow=False) for copy in copies):
            raise RuntimeError(f"one of {copies} differs from {dump}")


def time_fleet_diagnosis(host_count: int) -> None:
    """Each simulated host uploads the files of one real 15 s capture of a busy MVC server."""
    with tempfile.TemporaryDirectory() as root, closing(Swarm(Path(root), host_count + REAL_WORKERS)) as fleet:
        fleet.start()
        app = MvcApp(fleet, 10, "/catalog/tag3", 1)
        fleet.cli("diagnose", "--on", "h0", "--app", str(app.pid), "--out", "sample")
        app.close()
        sample_directory = Path(fleet.disks.name, "sample")
        sample_directory.mkdir()
        files = [path for path in (fleet.root / "sample" / "h0").rglob("*") if path.is_file()]
        for path in files:
            shutil.copy(path, sample_directory)
        show(f"{len(files)} files for each host, kB", sum(path.stat().st_size for path in files) / 1e3)
        simulated_hosts = ",".join(f"!{host}" for host in fleet.hosts[:REAL_WORKERS])
        started_at = time.perf_counter()
        fleet.capture("diagnose", simulated_hosts)
        show("From the request until the files are stored, s", time.perf_counter() - started_at)
        report_text = fleet.run(fleet.binaries / "fleetcap", "report", "last")
        show("Until the findings are printed, s", time.perf_counter() - started_at)
        if len(fleet.cli("report", "last")["hosts"]) != host_count:
            raise RuntimeError(f"the report does not have {host_count} hosts:\n{report_text}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench dotnet_fleet", description=__doc__)
    parser.add_argument("--only", choices=["dump", "diagnose"])
    parser.add_argument("--hosts", type=int, default=1000, metavar="N")
    arguments = parser.parse_args()
    if arguments.only != "diagnose":
        compare_dump_transfers()
    if arguments.only != "dump":
        time_fleet_diagnosis(arguments.hosts)


if __name__ == "__main__":
    main()
