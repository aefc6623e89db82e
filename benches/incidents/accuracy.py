"""Runs scenarios against fleetcap, and replays saved runs.

A run's directory has `expectation.json`, `effects.txt`, `report.json` and `artifacts/`. A managed leak
also has `heap/`.
"""

import json
import subprocess
import threading
import time
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from catalog import Effect, Fault, Intensity
from effects import HANG_TIMEOUT, EffectProbe, Metrics
from lib.fleet import Json
from lib.processes import ENVIRONMENT, wait_until
from scenarios import MEAN_REQUEST_RATE, Scenario
from scoring import Expectation, Scoreboard
from testbed import Host, Testbed, kill_service, parse_cli_output

ONSET_SECONDS = 1.5
BASELINE_SECONDS = 2
IRREVERSIBLE_EFFECTS = (Effect.HEAP_GROWTH, Effect.RSS_GROWTH, Effect.HANG, Effect.EXIT)


class ScenarioRunner:
    def __init__(self, testbed: Testbed, duration: int, recipe: str | None) -> None:
        self.testbed = testbed
        self.duration = duration
        self.recipe = recipe
        self.healthy_metrics: dict[str, Metrics] = {}

    def run_scenario(self, scenario: Scenario, directory: Path, scoreboard: Scoreboard) -> None:
        directory.mkdir(parents=True)
        fault, expectation = scenario.fault, self.create_expectation(scenario)
        hosts = self.prepare_hosts(scenario)
        effects = dict.fromkeys(scenario.affected_hosts, fault.effect) if fault else {}
        probes = [EffectProbe(host, effects.get(host.name)) for host in hosts]
        self.start_load(scenario, hosts)
        capture_ended = threading.Event()
        if fault and fault.effect == Effect.EXIT:
            arguments = (scenario, capture_ended)
            threading.Thread(target=self.inject_fault_during_recording, args=arguments, daemon=True).start()
        else:
            self.inject_fault(scenario)
        time.sleep(ONSET_SECONDS)

        report = self.capture_report(hosts, directory / "artifacts")
        capture_ended.set()
        # A saturated service may not serve its metrics until the load stops.
        for host in hosts:
            host.load.is_stopping = True
        verifications = {
            probe.host.name: probe.verify_effect(self.healthy_metrics[scenario.runtime]) for probe in probes
        }
        heap_report = self.capture_heap_report(expectation, directory / "heap")
        self.reset_hosts(scenario, hosts)

        (directory / "report.json").write_text(json.dumps(report, indent=1))
        (directory / "effects.txt").write_text(
            "".join(f"{name}: {verification.evidence}\n" for name, verification in verifications.items())
        )
        failures = [f"{name}: {row.evidence}" for name, row in verifications.items() if not row.is_confirmed]
        if failures and "error" not in report:
            scoreboard.add_invalid_run(scenario.name, f"unexpected effect on {'; '.join(failures)}")
        else:
            (directory / "expectation.json").write_text(json.dumps(asdict(expectation), indent=1))
            scoreboard.add_run(scenario.name, expectation, report, heap_report)

    def hold_scenario(self, scenario: Scenario, hold_seconds: int) -> None:
        """Keeps the scenario running, for captures by hand."""
        self.start_load(scenario, hosts := self.prepare_hosts(scenario))
        self.inject_fault(scenario)
        print(f"{scenario.name} runs for {hold_seconds} s. Expected: {self.create_expectation(scenario)}")
        for host in hosts:
            print(f"{host.name}: pid {host.service.process.pid}, port {host.port}, --app {host.alias}")
        controller_pid = self.testbed.fleet.services["controller"].process.pid
        context = self.testbed.fleet.get_admin_directory() / "admin.toml"
        print(f"nsenter -t {controller_pid} -n {self.testbed.binaries}/fleetcap --context {context} apps", flush=True)
        time.sleep(hold_seconds)

    def create_expectation(self, scenario: Scenario) -> Expectation:
        if not (fault := scenario.fault):
            return Expectation()
        return Expectation(
            hosts=list(scenario.affected_hosts),
            kinds=list(fault.kinds),
            functions=list(fault.functions),
            subject=fault.subject and fault.subject.format_map(self.testbed.dependencies.get_addresses()),
            required_text=list(fault.required_text),
            retention_root=fault.retention_root,
        )

    def prepare_hosts(self, scenario: Scenario) -> list[Host]:
        hosts = self.testbed.prepare_hosts(scenario.runtime, list(scenario.request_rates))
        if scenario.runtime not in self.healthy_metrics:
            probe = EffectProbe(hosts[0], None)
            self.testbed.start_load(hosts[0], 3 * MEAN_REQUEST_RATE, "baseline")
            time.sleep(BASELINE_SECONDS)
            self.testbed.stop_load(hosts)
            self.healthy_metrics[scenario.runtime] = probe.read_request_metrics()
        for host in hosts:
            host.replace_settings(scenario.fault.fleet_settings if scenario.fault else {})
        return hosts

    def start_load(self, scenario: Scenario, hosts: list[Host]) -> None:
        for host in hosts:
            self.testbed.start_load(host, scenario.request_rates[host.name], scenario.name)

    def inject_fault(self, scenario: Scenario) -> None:
        if not (fault := scenario.fault):
            return
        for name in scenario.affected_hosts:
            intensity = Intensity(scenario.magnitude, scenario.request_rates[name])
            self.inject_host_fault(self.testbed.hosts[name], fault, intensity)

    def inject_host_fault(self, host: Host, fault: Fault, intensity: Intensity) -> None:
        dependencies = self.testbed.dependencies
        addresses = dependencies.get_addresses()
        settings = {key: str(value).format_map(addresses) for key, value in fault.settings(intensity).items()}
        host.replace_settings({**fault.fleet_settings, **settings})
        if dependency := fault.slow_dependency:
            client = "" if dependency == "remote_dns" else host.name
            dependencies.extra_latencies_ms[dependency, client] = intensity.interpolate(250, 800)
        if fault.is_killed:
            kill_service(host.service)
        if fault.effect == Effect.NEIGHBOR_CPU:
            self.testbed.start_neighbor(host, intensity.interpolate(85, 100))
        if fault.effect == Effect.HANG:
            wait_until(f"a request to {host.name} hangs", lambda: host.load.get_oldest_request_age() > HANG_TIMEOUT)

    def inject_fault_during_recording(self, scenario: Scenario, capture_ended: threading.Event) -> None:
        """Injects the fault halfway through the affected host's recording."""
        while not capture_ended.wait(0.2):
            for capture in self.testbed.list_active_captures():
                if capture["host"] in scenario.affected_hosts and capture["deadline"]:
                    midpoint = datetime.fromisoformat(capture["deadline"]).timestamp() - self.duration / 2
                    if not capture_ended.wait(max(0, midpoint - time.time())):
                        self.inject_fault(scenario)
                    return

    def reset_hosts(self, scenario: Scenario, hosts: list[Host]) -> None:
        self.testbed.dependencies.extra_latencies_ms.clear()
        is_irreversible = scenario.fault is not None and scenario.fault.effect in IRREVERSIBLE_EFFECTS
        for host in hosts:
            host.stop_neighbor()
            if (is_irreversible and host.name in scenario.affected_hosts) or host.service.process.returncode:
                host.stop_service()
            else:
                host.replace_settings({})
        self.testbed.stop_load(hosts)

    def capture_report(self, hosts: list[Host], output_directory: Path) -> Json:
        if self.recipe:
            return self.testbed.run_recipe(self.recipe, hosts, self.duration, output_directory)
        return self.testbed.run_diagnose(hosts, self.duration, "--out", str(output_directory))

    def capture_heap_report(self, expectation: Expectation, output_directory: Path) -> Json | None:
        if not expectation.retention_root:
            return None
        hosts = [self.testbed.hosts[name] for name in expectation.hosts]
        return self.testbed.run_recipe("dotnet-heap", hosts, 0, output_directory)


def replay_run(directory: Path, binaries: Path, scoreboard: Scoreboard) -> None:
    def create_report(artifact_directory: Path) -> Json:
        command: list[str | Path] = [binaries / "fleetcap", "report", "--json", artifact_directory]
        result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=300, check=False)
        return parse_cli_output(result.stdout, result.stderr)

    expectation = Expectation(**json.loads((directory / "expectation.json").read_text()))
    heap_report = create_report(directory / "heap") if expectation.retention_root else None
    scoreboard.add_run(directory.name, expectation, create_report(directory / "artifacts"), heap_report)
