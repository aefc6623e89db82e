"""What every tool in the comparison must do, and the processes and folders that it gets."""

import os
import re
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

Word = str | Path
Way = Callable[[], object]

SOURCE, SNAPSHOT, LARGE = "source.bin", "snapshot.bin", "large.bin"
# Each step is one program, run in the host's folder. fleetcap also probes APM three times.
STEPS = ["rm apm.on", "touch started", f"cp {SOURCE} {SNAPSHOT}", "touch stopped", "touch apm.on"]
SCRIPT = " && ".join([*STEPS[:3], f"sha256sum {SNAPSHOT}", *STEPS[3:]])


class Fleet(ABC):
    """Hosts that are folders on this machine, under one tool."""

    def __init__(self, root: Path, size: int) -> None:
        self.root = root
        self.hosts = [f"h{number}" for number in range(size)]
        self.agents: list[int] = []
        self.daemons: list[subprocess.Popen[bytes]] = []
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(root), "LC_ALL": "C.UTF-8"}
        for host in self.hosts:
            (root / host).mkdir()
            (root / "fetched" / host).mkdir(parents=True)

    @abstractmethod
    def start(self) -> None:
        """Returns once every host takes commands."""

    @abstractmethod
    def jobs(self) -> dict[str, Way]:
        """The ways to run the job everywhere and bring the snapshots back."""

    @abstractmethod
    def transfers(self) -> dict[str, Way]:
        """The ways to bring the large file back from the first host."""

    def copy_of(self, host: str, name: str) -> Path:
        """Where the last job or transfer has put a host's file."""
        return self.root / "fetched" / host / name

    def run(self, *command: Word, check: bool = True) -> str:
        done = subprocess.run(
            command, cwd=self.root, env=self.environment, input="", capture_output=True, text=True
        )
        if check and done.returncode != 0:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
        return done.stdout

    def daemon(self, command: Sequence[Word], folder: Path) -> int:
        with (folder / "output.log").open("ab") as log:
            self.daemons.append(
                subprocess.Popen(
                    command,
                    cwd=folder,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )
        return self.daemons[-1].pid

    def close(self) -> None:
        for pid in family([daemon.pid for daemon in self.daemons]):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for daemon in self.daemons:
            daemon.wait()


def family(roots: Sequence[int]) -> list[int]:
    """These processes and their descendants."""
    found = list(roots)
    for pid in found:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                found.extend(map(int, children.read_text().split()))
    return found


def cost(pids: list[int]) -> tuple[float, float]:
    """Proportional memory in MiB, and CPU seconds so far."""
    kib = nanoseconds = 0
    for pid in pids:
        with suppress(OSError):
            kib += int(re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[0])
            # Linux's id for the process's CPU clock, which counts threads that have ended too.
            nanoseconds += time.clock_gettime_ns(~pid << 3 | 2)
    return kib / 1024, nanoseconds / 1e9


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def timed(way: Way) -> float:
    # Otherwise a tool that syncs would pay for writing the test's own files.
    os.sync()
    began = time.perf_counter()
    way()
    return time.perf_counter() - began


def show(what: str, figure: float) -> None:
    print(f"  {what:48}{figure:10.3f}", flush=True)


def unused_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(what: str, condition: Callable[[], object], seconds: float = 300) -> None:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.1)
