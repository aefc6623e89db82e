"""Builds and runs the .NET applications that the benchmark profiles."""

import json
import mmap
import selectors
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from ours import Fleetcap

REPOSITORY = Path(__file__).parents[2]
TOOLS = Path.home() / ".cache" / "fleetcap-tests"
DOTNET_ROOTS = {8: TOOLS / "dotnet8/lib/dotnet", 10: TOOLS / "dotnet/lib/dotnet"}
CONNECTION_COUNT = 4


def compile_program(fleet: Fleetcap, source: Path, major_version: int, libraries: Sequence[Path] = ()) -> list[Path]:
    """Returns the command that runs the program."""
    root = DOTNET_ROOTS[major_version]
    assembly = fleet.root / f"net{major_version}" / f"{source.stem}.dll"
    if not assembly.exists():
        assembly.parent.mkdir(exist_ok=True)
        references = [f"-reference:{path}" for path in root.glob("packs/Microsoft.*.App.Ref/*/ref/*/*.dll")]
        references += [f"-reference:{shutil.copy(path, assembly.parent)}" for path in libraries]
        compiler = next(root.glob("sdk/*/Roslyn/bincore/csc.dll"))
        fleet.run(root / "dotnet", compiler, "-optimize", f"-out:{assembly}", *references, source)
        framework = {"name": "Microsoft.AspNetCore.App", "version": f"{major_version}.0.0"}
        assembly.with_suffix(".runtimeconfig.json").write_text(json.dumps({"runtimeOptions": {"framework": framework}}))
    return [root / "dotnet", assembly]


class App(ABC):
    """A process that exits when its stdin closes."""

    def __init__(self, fleet: Fleetcap, command: list[Path], *arguments: str) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=fleet.root))
        self.process = subprocess.Popen(
            [*command, *arguments],
            cwd=self.directory,
            env=fleet.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        fleet.daemons.append(self.process)
        self.pid = self.process.pid
        self.ready_words = self.read_words()

    @abstractmethod
    def get_work_count(self) -> int:
        """Returns the number of completed iterations or requests."""

    def read_words(self) -> list[str]:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the app with pid {self.pid} has exited")
        return line.decode().split()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class CpuApp(App):
    def __init__(self, fleet: Fleetcap, major_version: int, idle_thread_count: int) -> None:
        command = compile_program(fleet, REPOSITORY / "tests/apps/dotnet/CpuWorkloads.cs", major_version)
        super().__init__(fleet, command, str(idle_thread_count))
        self.request_count = 0

    def start_workload(self, request: str) -> None:
        self.request_count += 1
        (self.directory / f"request-{self.request_count}").write_text(request)

    def run_workload(self, request: str) -> dict[str, int]:
        """Returns each method's thread CPU time, in nanoseconds."""
        self.start_workload(request)
        return self.read_results()

    def read_results(self) -> dict[str, int]:
        nanoseconds = {}
        while (words := self.read_words())[0] != "done":
            nanoseconds[words[1]] = int(words[2])
        return nanoseconds

    def get_work_count(self) -> int:
        with (
            (self.directory / "iterations").open("rb") as file,
            mmap.mmap(file.fileno(), 8, prot=mmap.PROT_READ) as view,
        ):
            return int.from_bytes(view, "little")


class MvcApp(App):
    """A server under closed-loop load. Each connection has `pipeline_depth` outstanding requests."""

    def __init__(self, fleet: Fleetcap, major_version: int, path: str, pipeline_depth: int) -> None:
        super().__init__(fleet, compile_program(fleet, REPOSITORY / "benches/apps/MvcServer.cs", major_version))
        self.request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
        self.response_count = 0
        self.is_closed = False
        self.load_thread = threading.Thread(target=self.send_requests, args=(pipeline_depth,), daemon=True)
        self.load_thread.start()

    def send_requests(self, pipeline_depth: int) -> None:
        with selectors.DefaultSelector() as selector:
            connections = [
                socket.create_connection(("127.0.0.1", int(self.ready_words[1]))) for _ in range(CONNECTION_COUNT)
            ]
            for connection in connections:
                selector.register(connection, selectors.EVENT_READ, connection)
                connection.sendall(self.request * pipeline_depth)
            while not self.is_closed:
                for key, _ in selector.select(0.1):
                    if not (responses := key.data.recv(1 << 20)):
                        return
                    count = responses.count(b"HTTP/1.1 200")
                    self.response_count += count
                    key.data.sendall(self.request * count)
            for connection in connections:
                connection.close()

    def get_work_count(self) -> int:
        return self.response_count

    def close(self) -> None:
        self.is_closed = True
        self.load_thread.join()
        super().close()


def read_cpu_seconds(pid: int) -> float:
    """Reads Linux's clock of the whole process, which includes threads that have exited."""
    return time.clock_gettime(~pid << 3 | 2)
