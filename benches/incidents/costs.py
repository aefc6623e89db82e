"""Measures what `diagnose` costs: the application's CPU time, and the latency of the report."""

import statistics
import sys
import time
from datetime import datetime

from effects import EffectProbe
from lib.fleet import Json
from scenarios import list_host_names
from testbed import Host, Testbed

OVERHEAD_REQUEST_RATE = 200
# Long enough for tiered compilation to finish.
OVERHEAD_WARM_UP_SECONDS = 20
LATENCY_HOST_COUNT = 20
LATENCY_REQUEST_RATE = 10


def run_checked_diagnose(testbed: Testbed, hosts: list[Host], duration: int) -> Json:
    report = testbed.run_diagnose(hosts, duration)
    if "error" in report:
        sys.exit(f"diagnose failed: {report['error']}")
    return report


def measure_overhead(testbed: Testbed, runtime: str, duration: int, round_count: int) -> None:
    """Compares two hosts with equal load while `diagnose` starts, records and stops on one of them.

    The ratio of their costs cancels changes in the machine's speed. It is divided by the same ratio
    in the intervals before and after, which cancels the difference between the two processes.
    """
    hosts = testbed.prepare_hosts(runtime, list_host_names(2))
    for host in hosts:
        testbed.start_load(host, OVERHEAD_REQUEST_RATE, "overhead")
    time.sleep(OVERHEAD_WARM_UP_SECONDS)

    def measure_cpu_ms(is_diagnosed: bool) -> list[float]:
        probes = [EffectProbe(host, None) for host in hosts]
        if is_diagnosed:
            run_checked_diagnose(testbed, hosts[:1], duration)
        else:
            time.sleep(duration / 2)
        return [probe.read_request_metrics()["cpu_ms"] for probe in probes]

    costs = [measure_cpu_ms(is_diagnosed=index % 2 == 1) for index in range(2 * round_count + 1)]
    testbed.stop_load(hosts)
    ratios = [cost / control_cost for cost, control_cost in costs]
    overheads = [ratio / statistics.median(ratios[::2]) - 1 for ratio in ratios[1::2]]
    print(
        f"{runtime}: median {statistics.median(overheads):+.1%} CPU time per request"
        f" (rounds: {', '.join(f'{overhead:+.1%}' for overhead in overheads)};"
        f" noise ±{statistics.stdev(ratios[::2]):.1%});"
        f" without diagnose {statistics.median(control_cost for _, control_cost in costs):.2f} ms",
        flush=True,
    )


def measure_report_latency(testbed: Testbed, runtime: str, duration: int, round_count: int) -> None:
    """Measures from the last capture's deadline until the CLI exits."""
    hosts = testbed.prepare_hosts(runtime, list_host_names(LATENCY_HOST_COUNT))
    for host in hosts:
        testbed.start_load(host, LATENCY_REQUEST_RATE, "latency")
    latencies = []
    for _ in range(round_count):
        report = run_checked_diagnose(testbed, hosts, duration)
        exit_time = time.time()
        captures = testbed.fleet.get_json(f"/jobs/{report['job']}")["captures"]
        if errors := [capture["error"] for capture in captures if capture["error"]]:
            sys.exit(f"{len(errors)} captures failed: {errors[0]}")
        latencies.append(exit_time - max(datetime.fromisoformat(row["deadline"]).timestamp() for row in captures))
    testbed.stop_load(hosts)
    print(
        f"{runtime}: median {statistics.median(latencies):.2f} s from the end of recording to the report"
        f" on {len(hosts)} hosts (rounds: {', '.join(f'{latency:.2f}' for latency in latencies)})",
        flush=True,
    )
