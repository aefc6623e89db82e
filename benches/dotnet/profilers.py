"""Starts and stops fleetcap, dotnet-monitor and perf against one process."""

import signal
import subprocess
import threading
import time
import urllib.request
from abc import ABC, abstractmethod
from pathlib import Path

from apps import DOTNET_ROOTS, TOOLS
from fleet import family, listens, unused_port, wait_until
from ours import Fleetcap


class Profiler(ABC):
    def __init__(self, fleet: Fleetcap, name: str) -> None:
        self.fleet = fleet
        self.name = name

    @abstractmethod
    def start(self, pid: int, seconds: float) -> None:
        """Returns once it records. It then records for at least `seconds`."""

    @abstractmethod
    def stop(self) -> int:
        """Returns the size of its files, in bytes."""

    @abstractmethod
    def list_pids(self) -> list[int]:
        """Returns its processes on the profiled host."""


class FleetcapProfiler(Profiler):
    """`name` is a recipe with its options, optionally after the word `recorder`."""

    def start(self, pid: int, seconds: float) -> None:
        words = [*self.name.split(), "--on", "all", "--app", str(pid)]
        self.is_recorder = words[0] == "recorder"
        if self.is_recorder:
            self.job: str = self.fleet.cli("recorder", "set", "benchmark", *words[1:])["jobs"][0]
        else:
            self.job = self.fleet.cli("capture", *words, "--for", "5m", "--detach", "--yes")["id"]
        self.fleet.cli("wait", self.job, "--until", "recording")

    def stop(self) -> int:
        if self.is_recorder:
            self.fleet.cli("recorder", "remove", "benchmark", "--yes")
        else:
            self.fleet.cli("stop", self.job)
        captures = self.fleet.cli("wait", self.job)["captures"]
        return sum(artifact["size"] for capture in captures for artifact in capture["artifacts"])

    def list_pids(self) -> list[int]:
        return family(self.fleet.agents)


class MonitorProfiler(Profiler):
    """dotnet-monitor finds processes through TMPDIR, so it sees only the benchmark's."""

    def __init__(self, fleet: Fleetcap) -> None:
        super().__init__(fleet, "dotnet-monitor")
        self.port = unused_port()
        assembly = TOOLS / "dotnet-monitor/libexec/dotnet-monitor/dotnet-monitor.dll"
        options = ["--no-auth", "--metrics", "false", "--urls", f"http://127.0.0.1:{self.port}"]
        self.pid = fleet.daemon([DOTNET_ROOTS[10] / "dotnet", assembly, "collect", *options], fleet.root)
        wait_until("dotnet-monitor", lambda: listens(self.port))

    def start(self, pid: int, seconds: float) -> None:
        url = f"http://127.0.0.1:{self.port}/trace?pid={pid}&profile=Cpu&durationSeconds={int(seconds) + 1}"
        response = urllib.request.urlopen(url)
        self.size = len(response.read(1))
        self.download_thread = threading.Thread(target=lambda: setattr(self, "size", 1 + len(response.read())))
        self.download_thread.start()

    def stop(self) -> int:
        self.download_thread.join()
        return self.size

    def list_pids(self) -> list[int]:
        return [self.pid]


class PerfProfiler(Profiler):
    """Copies as much of each stack as fleetcap does. It does not unwind while it records."""

    def __init__(self, fleet: Fleetcap) -> None:
        super().__init__(fleet, "perf")
        self.path: Path = fleet.root / "perf.data"

    def start(self, pid: int, seconds: float) -> None:
        self.path.unlink(missing_ok=True)
        options = ["-q", "-N", "-e", "cpu-clock", "-F", "99", "--call-graph", "dwarf,32768", "-o", str(self.path)]
        self.process = subprocess.Popen(["perf", "record", *options, "-p", str(pid), "--", "sleep", str(seconds + 60)])
        self.fleet.daemons.append(self.process)
        wait_until("perf", lambda: self.path.exists() and self.path.stat().st_size > 0)
        time.sleep(0.2)

    def stop(self) -> int:
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        return self.path.stat().st_size

    def list_pids(self) -> list[int]:
        return [self.process.pid]
