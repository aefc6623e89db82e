"""Runs fleetcap and its peers on the same work, checks every result, and prints the ratios.

Each step is one program. fleetcap is timed through its CLI, with a `fleetcap-worker` process per host,
and also probes APM three times. Salt uses threaded minions and its Python API, which is faster than
its CLI. Ansible runs one `raw` task with a fork per host. It and the parallel ssh loop reuse open
connections.

Where fleetcap's CPU time goes on two cores, by `perf`: the runner takes 40%, the steps and probes 30%,
the worker 15%, and the controller and Redis 13%; no function or system call exceeds 5%. The host hashes
the 256 MiB file for 0.2 s, and the transfer keeps both cores 85% busy. Of its 1.1 s of CPU time, 32% is
SHA-256 on both sides, 17% is AES, and most of the rest is copying.
"""

import argparse
import filecmp
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fleet import LARGE, SNAPSHOT, SOURCE, Fleet, Way, cost, family, show, timed
from ours import Fleetcap
from peers import Ansible, Salt, Ssh

TOOLS: dict[str, Callable[[Path, int], Fleet]] = {"fleetcap": Fleetcap, "ssh": Ssh, "Salt": Salt, "Ansible": Ansible}
LARGE_MIB = 256
IDLE_SECONDS = 30


@dataclass
class Figures:
    """For one tool, by the way in which it was driven."""

    job_seconds: dict[str, float] = field(default_factory=dict)
    spread_ms: dict[str, float] = field(default_factory=dict)
    transfer_seconds: dict[str, float] = field(default_factory=dict)
    idle_mib: dict[str, float] = field(default_factory=dict)
    idle_cpu_percent: dict[str, float] = field(default_factory=dict)


def medians(run: Callable[[], tuple[float, ...]], most: int) -> list[float]:
    """Of up to `most` runs after one to warm up. A slow tool gets as few as three."""
    run()
    runs: list[tuple[float, ...]] = []
    while len(runs) < 3 or (len(runs) < most and sum(figures[0] for figures in runs) < 8):
        runs.append(run())
    return [statistics.median(column) for column in zip(*runs)]


def expect_copy(fleet: Fleet, host: str, source: str, name: str) -> None:
    copy = fleet.copy_of(host, name)
    filecmp.clear_cache()
    if not filecmp.cmp(fleet.root / host / source, copy, shallow=False):
        raise RuntimeError(f"{copy} differs from the host's file")
    copy.unlink()


def job(fleet: Fleet, way: Way) -> tuple[float, float]:
    folders = [fleet.root / host for host in fleet.hosts]
    for folder in folders:
        (folder / SOURCE).write_bytes(os.urandom(64 << 10))
        (folder / "apm.on").touch()
        for trace in ("started", "stopped"):
            (folder / trace).unlink(missing_ok=True)
    seconds = timed(way)
    starts = []
    for folder in folders:
        expect_copy(fleet, folder.name, SOURCE, SNAPSHOT)
        times = [(folder / name).stat().st_mtime_ns for name in ("started", "stopped", "apm.on")]
        if times != sorted(times):
            raise RuntimeError(f"the steps on {folder.name} did not all run, or not in order")
        starts.append(times[0])
    return seconds, (max(starts) - min(starts)) / 1e6


def transfer(fleet: Fleet, way: Way) -> tuple[float]:
    seconds = timed(way)
    expect_copy(fleet, fleet.hosts[0], LARGE, LARGE)
    return (seconds,)


def write_and_sync(folder: Path, data: bytes) -> tuple[float]:
    """What the disk alone takes for a durable copy."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return (timed(partial(write_durably, file.fileno(), data)),)


def write_durably(file: int, data: bytes) -> None:
    os.write(file, data)
    os.fdatasync(file)


def measure(tool: str, size: int, extras: bool) -> Figures:
    figures = Figures()
    with tempfile.TemporaryDirectory(prefix="compare-") as root, closing(TOOLS[tool](Path(root), size)) as fleet:
        fleet.start()
        for name, way in fleet.jobs().items():
            figures.job_seconds[name], figures.spread_ms[name] = medians(lambda: job(fleet, way), 15)
        if not extras:
            return figures
        if tool in ("fleetcap", "Salt"):
            agents = family(fleet.agents)
            _, before = cost(agents)
            time.sleep(IDLE_SECONDS)
            mib, after = cost(agents)
            figures.idle_mib["agent"] = mib / size
            figures.idle_cpu_percent["agent"] = 100 * (after - before) / IDLE_SECONDS / size
        large = os.urandom(LARGE_MIB << 20)
        (fleet.root / fleet.hosts[0] / LARGE).write_bytes(large)
        if tool == "fleetcap":
            show(f"Writing and syncing {LARGE_MIB} MiB alone, s", *medians(lambda: write_and_sync(fleet.root, large), 5))
        for name, way in fleet.transfers().items():
            (figures.transfer_seconds[name],) = medians(lambda: transfer(fleet, way), 5)
    return figures


def tabulate(title: str, by_tool: dict[str, dict[str, float]]) -> None:
    rows = [(tool, way, value) for tool, ways in by_tool.items() for way, value in ways.items()]
    ours = min(by_tool.get("fleetcap", {}).values(), default=0)
    if rows:
        print(f"\n{title}")
    for tool, way, value in rows:
        ratio = f"{value / ours:8.1f} times fleetcap's" if ours and tool != "fleetcap" else ""
        print(f"  {tool + ', ' + way:28}{value:10.3f}{ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench compare", description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 10, 50], metavar="N")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--extras-at", type=int, default=50, metavar="N", help="the size at which to measure idling and a large file too")
    options = parser.parse_args()
    for size in options.hosts:
        results = {tool: measure(tool, size, size == options.extras_at) for tool in options.tools}
        for title, figure in (
            (f"The job on {size} hosts, in seconds", "job_seconds"),
            ("The spread of its start times, in ms", "spread_ms"),
            (f"Bringing back {LARGE_MIB} MiB, in seconds", "transfer_seconds"),
            ("Idle memory (PSS), in MiB", "idle_mib"),
            ("Idle CPU, in percent of a core", "idle_cpu_percent"),
        ):
            if size > 1 or figure != "spread_ms":
                tabulate(title, {tool: getattr(figures, figure) for tool, figures in results.items()})


if __name__ == "__main__":
    main()
