"""Verifies, without fleetcap, that a fault had its effect on a host."""

import time
from dataclasses import dataclass

from catalog import Effect
from testbed import Host, get_cpu_seconds

HANG_TIMEOUT = 2
MIB = 1 << 20
# For each effect: its per-request metric, and the minimum ratio and difference to the healthy value.
THRESHOLDS = {
    Effect.CPU: ("cpu_ms", 2, 2),
    Effect.ALLOCATION: ("allocated_bytes", 5, MIB),
    Effect.LATENCY: ("latency_ms", 2, 20),
    Effect.EXCEPTIONS: ("exceptions", 10, 3),
}
Metrics = dict[str, float]


@dataclass(frozen=True)
class Verification:
    is_confirmed: bool
    evidence: str


class EffectProbe:
    """Measures one host from the probe's creation until `verify_effect`."""

    def __init__(self, host: Host, effect: Effect | None) -> None:
        self.host = host
        self.effect = effect
        self.initial_heap_bytes = self.collect_garbage() if effect == Effect.HEAP_GROWTH else 0
        self.initial_counters = host.read_counters()

    def collect_garbage(self) -> int:
        return int(self.host.call_admin("POST", "collect"))

    def read_request_metrics(self) -> Metrics:
        """Returns each counter's increase per request."""
        increases = {name: value - self.initial_counters[name] for name, value in self.host.read_counters().items()}
        return {name: increase / increases["requests"] for name, increase in increases.items()}

    def verify_effect(self, healthy_metrics: Metrics) -> Verification:
        host, elapsed = self.host, time.monotonic() - self.initial_counters["time"]
        exit_status = host.service.process.returncode
        if self.effect == Effect.EXIT or exit_status is not None:
            return Verification(self.effect == Effect.EXIT and bool(exit_status), f"exit status {exit_status}")
        if self.effect == Effect.HANG:
            age = host.load.get_oldest_request_age()
            return Verification(age > elapsed / 2, f"{len(host.load.start_times)} requests pending for {age:.0f} s")
        if host.neighbor:
            core_count = get_cpu_seconds(host.neighbor) / elapsed
            return Verification(core_count > 0.3, f"the other process used {core_count:.2f} cores")
        if self.effect in (Effect.HEAP_GROWTH, Effect.RSS_GROWTH):
            if self.effect == Effect.HEAP_GROWTH:
                growth = float(self.collect_garbage() - self.initial_heap_bytes)
            else:
                growth = host.read_counters()["rss_bytes"] - self.initial_counters["rss_bytes"]
            return Verification(growth / elapsed > MIB, f"memory grew by {growth / elapsed / MIB:.1f} MiB/s")
        metrics = self.read_request_metrics()
        usage = f"{metrics['cpu_ms'] / metrics['time'] / 1000:.2f} cores"
        if self.effect is None:
            evidence = f"{usage}, {metrics['latency_ms']:.1f} ms latency, {host.load.failure_count} failed requests"
            return Verification(host.load.failure_count == 0, evidence)
        name, min_ratio, min_difference = THRESHOLDS[self.effect]
        actual, healthy = metrics[name], healthy_metrics[name]
        is_confirmed = actual >= max(healthy * min_ratio, healthy + min_difference)
        return Verification(is_confirmed, f"{usage}, {name} per request {actual:.1f}, healthy {healthy:.1f}")
