"""Simulated hosts: each is a worker, a service and its load. The controller and the dependencies are shared.

Invariant: a worker's `apps` policy allows only its host's alias, which contains a random token.
"""

import asyncio
import contextlib
import http.client
import json
import re
import secrets
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from dependencies import Dependencies
from lib.fleet import Fleet, Json, write_toml
from lib.processes import Service, send_signal, wait_until
from load import MAX_PENDING_REQUESTS, LoadGenerator
from runtimes import Command, build_service, create_service_command, create_titled_command

WARM_UP_REQUEST_COUNT = 600
WARM_UP_TOTAL_RATE = 400
WARM_UP_MAX_HOST_RATE = 200
# On a busy machine, a backlog of requests would starve the compiler threads.
WARM_UP_MAX_PENDING_REQUESTS = 3
WARM_UP_MAX_COMPILER_SHARE = 0.15
COMPILER_THREAD_PREFIXES = (".NET Tiered", "C1 Compiler", "C2 Compiler")


def get_cpu_seconds(service: Service) -> float:
    """Reads the CPU clock of each process, which includes its exited threads."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in service.list_process_tree())


def get_compiler_seconds(service: Service) -> float:
    """Returns the time for which the live JIT compiler threads have been running or runnable."""
    nanoseconds = 0
    for task in Path(f"/proc/{service.process.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith(COMPILER_THREAD_PREFIXES):
                nanoseconds += sum(map(int, (task / "schedstat").read_text().split()[:2]))
    return nanoseconds / 1e9


def get_rss_bytes(service: Service) -> int:
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in service.list_process_tree())
    return sum(int(kib) * 1024 for kib in re.findall(r"VmRSS:\s+(\d+)", statuses))


class Host:
    def __init__(self, name: str, alias: str, port: int) -> None:
        self.name = name
        self.alias = alias
        self.port = port
        self.runtime: str | None = None
        self.service: Service
        self.neighbor: Service | None = None
        self.load = LoadGenerator(port, 1, name)

    def call_admin(self, method: str, path: str) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, f"/admin/{path}")
            return json.loads(connection.getresponse().read() or "null")

    def replace_settings(self, settings: Mapping[str, int | str]) -> None:
        self.call_admin("POST", f"settings?{urlencode(settings)}")

    def read_counters(self) -> dict[str, float]:
        process_counters = {"cpu_ms": get_cpu_seconds(self.service) * 1000, "rss_bytes": get_rss_bytes(self.service)}
        return {**self.call_admin("GET", "metrics"), **process_counters, "time": time.monotonic()}

    def is_responding(self) -> bool:
        if self.service.process.returncode is not None:
            raise RuntimeError(f"the {self.runtime} service exited; see {self.service.log_path}")
        with contextlib.suppress(ConnectionRefusedError):
            return bool(self.read_counters())
        return False

    def stop_service(self) -> None:
        if self.runtime:
            kill_service(self.service)
            self.runtime = None

    def stop_neighbor(self) -> None:
        if self.neighbor:
            kill_service(self.neighbor)
            self.neighbor = None


def kill_service(service: Service) -> None:
    send_signal(service.list_process_tree(), signal.SIGKILL)
    service.process.wait()


class Testbed:
    def __init__(self, fleet: Fleet, binaries: Path) -> None:
        self.fleet = fleet
        self.binaries = binaries
        self.hosts: dict[str, Host] = {}
        self.token = secrets.token_hex(3)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.dependencies = Dependencies()
        asyncio.run_coroutine_threadsafe(self.dependencies.start(), self.loop).result()
        fleet.start_redis()
        fleet.start_controller("controller", binaries, {})

    def prepare_hosts(self, runtime: str, names: list[str]) -> list[Host]:
        """Starts the missing workers and services, and returns the hosts when they are warm and idle."""
        for host in self.hosts.values():
            if host.runtime != runtime:
                host.stop_service()
        hosts = [self.hosts.get(name) or self.start_worker(name) for name in names]
        cold_hosts = [host for host in hosts if not host.runtime]
        for host in cold_hosts:
            self.start_service(host, runtime)
        for host in cold_hosts:
            wait_until(f"the {runtime} service on {host.name} responds", host.is_responding, 120)
        self.warm_up(cold_hosts)
        self.fleet.wait_until_online(names)
        return hosts

    def warm_up(self, hosts: list[Host]) -> None:
        """Applies load until the JIT compilers are nearly idle, as they are in a long-running service."""

        def is_warm() -> bool:
            compiler_seconds = [get_compiler_seconds(host.service) for host in hosts]
            time.sleep(1)
            return all(
                host.load.success_count >= WARM_UP_REQUEST_COUNT
                and get_compiler_seconds(host.service) - previous_seconds < WARM_UP_MAX_COMPILER_SHARE
                for host, previous_seconds in zip(hosts, compiler_seconds, strict=True)
            )

        for host in hosts:
            rate = min(WARM_UP_MAX_HOST_RATE, WARM_UP_TOTAL_RATE / len(hosts))
            self.start_load(host, rate, "warm-up", WARM_UP_MAX_PENDING_REQUESTS)
        if hosts:
            wait_until("the services are warm", is_warm, 300)
        self.stop_load(hosts)

    def start_worker(self, name: str) -> Host:
        host = self.hosts[name] = Host(name, f"{self.token}-{name}", self.fleet.reserve_port())
        (self.fleet.root / name).mkdir()
        settings = {
            "name": name,
            "join_token_file": str(self.fleet.get_admin_directory() / "join.token"),
            "apps": [host.alias, f"{host.alias}.jar"],
        }
        write_toml(self.fleet.root / name / "worker.toml", settings)
        self.fleet.start_worker(name, self.binaries)
        return host

    def start_process(self, name: str, command: Command) -> Service:
        """Starts a process, and reaps it as soon as it exits, as a service manager does."""
        self.fleet.start_service(name, command)
        threading.Thread(target=self.fleet.services[name].process.wait, daemon=True).start()
        return self.fleet.services[name]

    def start_service(self, host: Host, runtime: str) -> None:
        settings = self.dependencies.get_addresses() | {"host_name": host.name, "port": str(host.port)}
        variables = [f"{key.upper()}={value}" for key, value in settings.items()]
        directory = self.fleet.root / host.name
        command = create_service_command(runtime, host.alias, directory, host.port)
        (self.fleet.root / f"{host.name}-service.log").unlink(missing_ok=True)
        host.service = self.start_process(f"{host.name}-service", ["env", f"HOME={directory}", *variables, *command])
        host.runtime = runtime

    def start_neighbor(self, host: Host, cpu_percent: int) -> None:
        command = create_titled_command(host.alias, build_service("native") / "logpack", str(cpu_percent))
        host.neighbor = self.start_process(f"{host.name}-neighbor", command)

    def start_load(self, host: Host, rate: float, seed: str, max_pending_requests: int = MAX_PENDING_REQUESTS) -> None:
        host.load = LoadGenerator(host.port, rate, f"{seed}/{host.name}", max_pending_requests)
        asyncio.run_coroutine_threadsafe(host.load.run(), self.loop)

    def stop_load(self, hosts: list[Host]) -> None:
        for host in hosts:
            host.load.is_stopping = True
        wait_until("the pending requests finish", lambda: not any(host.load.start_times for host in hosts))

    def run_cli(self, *arguments: str) -> Json:
        """Returns the command's JSON document, which has the key `error` if the command failed."""
        result = self.fleet.run_cli(self.binaries, "--json", *arguments)
        return parse_cli_output(result.stdout, result.stderr)

    def run_diagnose(self, hosts: list[Host], duration: int, *arguments: str) -> Json:
        return self.run_cli("diagnose", "--on", format_selector(hosts), "--for", f"{duration}s", *arguments)

    def run_recipe(self, recipe: str, hosts: list[Host], duration: int, output_directory: Path) -> Json:
        """Captures the hosts' services with `recipe`, and returns the report."""
        options = ["--on", format_selector(hosts), "--app", f"{self.token}-*", "--for", f"{duration}s", "--yes"]
        job = self.run_cli("capture", recipe, *options, "--out", str(output_directory))
        return job if job.get("error") else self.run_cli("report", str(output_directory))

    def list_active_captures(self) -> list[Json]:
        jobs = self.fleet.get_json("/jobs?active=true")
        return [capture for job in jobs for capture in self.fleet.get_json(f"/jobs/{job['id']}")["captures"]]


def format_selector(hosts: list[Host]) -> str:
    return f"name in ({','.join(host.name for host in hosts)})"


def parse_cli_output(stdout: str, stderr: str) -> Json:
    try:
        document: Json = json.loads(stdout)
    except json.JSONDecodeError:
        return {"error": " ".join(stderr.split())[-300:]}
    return document
