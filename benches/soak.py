"""Runs thousands of jobs on real workers, and shows whether anything grows."""

import argparse
import re
import tempfile
from contextlib import closing
from pathlib import Path

from fleet import SOURCE, cost, timed, wait_until
from ours import Fleetcap

ROUNDS = 4


def handles(pids: list[int]) -> int:
    return sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids)


def spooled(fleet: Fleetcap) -> int:
    return len(list(fleet.root.glob("h*/*/captures/*")))


def state(fleet: Fleetcap) -> dict[str, float]:
    # A host remembers a capture until its start window has passed.
    wait_until("the hosts to forget their captures", lambda: spooled(fleet) == 0, 120)
    redis = fleet.run("redis-cli", "-p", str(fleet.redis_port), "info")
    return {
        "controller MiB": cost([fleet.controller])[0],
        "controller fds": handles([fleet.controller]),
        "worker MiB": cost(fleet.agents)[0] / len(fleet.agents),
        "worker fds": handles(fleet.agents) / len(fleet.agents),
        "Redis keys": int(re.findall(r"keys=(\d+)", redis)[0]),
        "Redis MiB": int(re.findall(r"used_memory:(\d+)", redis)[0]) / (1 << 20),
        "spool": spooled(fleet),
    }


def soak(size: int, jobs: int) -> None:
    with tempfile.TemporaryDirectory(prefix="soak-") as root, closing(Fleetcap(Path(root), size)) as fleet:
        fleet.start()
        for host in fleet.hosts:
            (fleet.root / host / SOURCE).write_bytes(bytes(4096))
        each = jobs // ROUNDS
        for done in range(each, jobs + 1, each):
            seconds = sum(timed(lambda: fleet.capture("job", "all", "--start-within", "5s")) for _ in range(each))
            figures = {"jobs": done, "ms a job": 1000 * seconds / each, **state(fleet)}
            if done == each:
                print("".join(f"{name:>16}" for name in figures))
            print("".join(f"{figure:16.1f}" for figure in figures.values()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench soak", description=__doc__)
    parser.add_argument("--hosts", type=int, default=3, metavar="N")
    parser.add_argument("--jobs", type=int, default=4000, metavar="N")
    options = parser.parse_args()
    soak(options.hosts, options.jobs)
