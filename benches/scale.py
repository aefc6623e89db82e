"""Puts thousands of hosts on one controller and a real Redis, and measures what that takes.

The simulated hosts share four processes, and run the real enrollment, agent, queue and upload code. Each
pair shares a Redis write connection, to fit 20,000 open files. A stop is timed until its job ends, with
a real worker's file stored.

Where the CPU time goes with 10,000 hosts on two cores: heartbeats (2,000 a second) and waiting for
commands take 0.6 of a core, even when idle. The controller has no hot spot: a third is SQL, a quarter
file creation and syncing, and a fifth TLS and HTTP. During a job's start, it gets less than one core.
On a slow VM, the time per host is up to 1.6 times that with 1,000 hosts.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from fleet import Word, cost, peak_mib, show, timed, wait_until
from ours import ENROLMENT, Fleetcap

HOSTS_IN_A_PROCESS = 2500
# For the jobs that are stopped under load, whose hosts must not queue behind thousands in one process.
REAL_WORKERS = 5
STOPS = 30
# Long enough to include the saving of every host's heartbeat.
IDLE_SECONDS = 60


class Swarm(Fleetcap):
    """All but a few hosts share a few processes and skip the tools. See worker/examples/swarm.rs."""

    most_offline = 0

    def start_hosts(self) -> None:
        # Real hosts have their own disks. These would otherwise compete for the controller's.
        self.disks = tempfile.TemporaryDirectory(dir="/dev/shm")
        small = self.root / "small.bin"
        small.write_bytes(os.urandom(4096))
        recipe = f'start.run = ["true"]\nstop.run = ["cp", "{small}", "{{out}}"]'
        (self.root / "recipes" / "small.toml").write_text(recipe)
        for host in self.hosts[:REAL_WORKERS]:
            self.start_worker(host, ENROLMENT)
        (self.root / "swarm.toml").write_text(
            f'{self.redis_url}join_token_file = "controller/join.token"\n'
            f'data_dir = "{self.disks.name}"\n'
        )
        for first in range(REAL_WORKERS, len(self.hosts), HOSTS_IN_A_PROCESS):
            count = min(HOSTS_IN_A_PROCESS, len(self.hosts) - first)
            swarm: list[Word] = [self.binaries / "examples" / "swarm", "swarm.toml", str(first), str(count)]
            self.agents.append(self.daemon(swarm, self.root))

    def job_everywhere(self) -> None:
        self.capture("small", "all")
        files = sum(len(capture["artifacts"]) for capture in self.last["captures"])
        if files != len(self.hosts):
            raise RuntimeError(f"{files} files came back from {len(self.hosts)} hosts")

    def all_answer(self) -> bool:
        self.most_offline = max(self.most_offline, len(self.hosts) - self.online())
        return not any(host["error"] for host in self.api_apps())

    def api_apps(self) -> list[dict[str, object]]:
        hosts: list[dict[str, object]] = self.cli("apps")
        return hosts


def restart(fleet: Swarm, pid: int, start: Callable[[], None]) -> float:
    """Seconds from the new process's start until every host has answered a question."""
    os.kill(pid, signal.SIGKILL)
    next(daemon for daemon in fleet.daemons if daemon.pid == pid).wait()
    began = time.perf_counter()
    start()
    wait_until("every host", fleet.all_answer)
    return time.perf_counter() - began


def stops_under_load(fleet: Swarm, job_seconds: float) -> dict[str, list[float]]:
    """How long other jobs take to stop, all through a job on every host, by what that is doing."""
    start = ["capture", "small", "--for", "10m", "--detach", "--on"]
    jobs = [fleet.cli(*start, f"name=h{number % REAL_WORKERS}")["id"] for number in range(STOPS)]
    for job in jobs:
        fleet.cli("wait", job, "--until", "recording")
    seconds: dict[str, list[float]] = {"starts": [], "uploads": []}
    with ThreadPoolExecutor() as pool:
        load = pool.submit(fleet.job_everywhere)
        for job in jobs:
            time.sleep(job_seconds / STOPS)
            newest = fleet.cli("jobs", "--limit", "1")[0]
            began = time.perf_counter()
            fleet.cli("stop", job)
            if not newest["ended_at"]:
                all_started = newest["id"] not in jobs and not newest["counts"]["pending"]
                seconds["uploads" if all_started else "starts"].append(time.perf_counter() - began)
        load.result()
    return seconds


def measure(size: int) -> None:
    with tempfile.TemporaryDirectory(prefix="scale-") as root, closing(Swarm(Path(root), size)) as fleet:
        print(f"\n{size} hosts")
        show("Enrolling them all, s", timed(fleet.start))
        _, before = cost([fleet.controller])
        time.sleep(IDLE_SECONDS)
        show("Idle controller, % of a core", 100 * (cost([fleet.controller])[1] - before) / IDLE_SECONDS)
        for run in ("first", "second"):
            _, before = cost([fleet.controller])
            seconds = timed(fleet.job_everywhere)
            show(f"A job on all, {run} run, s", seconds)
            show("  for each host, ms", 1000 * seconds / size)
            show("  the controller's CPU, s", cost([fleet.controller])[1] - before)
        for phase, stops in stops_under_load(fleet, seconds).items():
            if stops:
                show(f"A stop while such a job {phase}, median of {len(stops)}, s", statistics.median(stops))
                show("  the slowest, s", max(stops))
        for command in (["hosts"], ["apm", "status"], ["jobs"], ["status", fleet.last["id"]]):
            show(f"fleetcap {command[0]}, s", timed(lambda: fleet.run(fleet.binaries / "fleetcap", *command)))
        show("The controller's peak memory, MiB", peak_mib(fleet.controller))
        show("All back after a Redis restart, s", restart(fleet, fleet.redis, fleet.start_redis))
        show("All back after a controller restart, s", restart(fleet, fleet.controller, fleet.start_controller))
        show("Most hosts shown offline meanwhile", fleet.most_offline)
        show("fleetcap recipe list, s", timed(lambda: fleet.cli("recipe", "list")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench scale", description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1000, 10_000], metavar="N")
    for hosts in parser.parse_args().hosts:
        measure(hosts)
