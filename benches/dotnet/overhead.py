"""Measures what each profiler costs the application and the host.

Two identical processes run concurrently, and one is profiled. The ratio of their CPU time for each
unit of work cancels changes in the machine's speed, and the roles alternate to cancel the rest.
"""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from apps import App, read_cpu_seconds
from fleet import cost
from profilers import Profiler


@dataclass
class Round:
    cost_ratio: float
    # The application's extra CPU time for starting and stopping the profiler.
    fixed_seconds: float
    collector_share: float
    collector_mib: float
    file_bytes_per_second: float


def read_usage(app: App) -> tuple[float, int]:
    return read_cpu_seconds(app.pid), app.get_work_count()


def measure_round(profiler: Profiler, app: App, control: App, seconds: float) -> Round:
    def read_both() -> list[tuple[float, int]]:
        return [read_usage(app), read_usage(control)]

    def subtract(after: list[tuple[float, int]], before: list[tuple[float, int]]) -> list[tuple[float, int]]:
        return [(new[0] - old[0], new[1] - old[1]) for new, old in zip(after, before, strict=True)]

    before_start = read_both()
    profiler.start(app.pid, seconds)
    started_at, pids = time.monotonic(), profiler.list_pids()
    (_, first_collector_seconds), first = cost(pids), read_both()
    time.sleep(seconds)
    last = read_both()
    collector_mib, last_collector_seconds = cost(pids)
    file_bytes = profiler.stop()
    recorded_seconds, after_stop = time.monotonic() - started_at, read_both()

    (cpu, work), (control_cpu, control_work) = subtract(last, first)
    (total_cpu, total_work), (total_control_cpu, total_control_work) = subtract(after_stop, before_start)
    control_cost = (total_control_cpu - control_cpu) / (total_control_work - control_work)
    return Round(
        cost_ratio=(cpu / work) / (control_cpu / control_work),
        fixed_seconds=total_cpu - cpu - control_cost * (total_work - work),
        collector_share=(last_collector_seconds - first_collector_seconds) / cpu,
        collector_mib=collector_mib,
        file_bytes_per_second=file_bytes / recorded_seconds,
    )


def print_overhead(
    title: str, apps: Sequence[App], profilers: Sequence[Profiler], pair_count: int, seconds: float
) -> None:
    cpu, work = read_usage(apps[0])
    time.sleep(1)
    new_cpu, new_work = read_usage(apps[0])
    rate = new_work - work
    print(f"\n{title}: {rate} units of work a second, {1e6 * (new_cpu - cpu) / rate:.0f} µs each")
    print(f"  {'':44}{'app CPU':>8}{'range':>16}{'start+stop':>12}{'collector':>11}{'memory':>10}{'files':>13}")
    for profiler in profilers:
        pairs = [
            [measure_round(profiler, apps[index], apps[1 - index], seconds) for index in (0, 1)]
            for _ in range(pair_count)
        ]
        percents = [100 * (statistics.geometric_mean(one.cost_ratio for one in pair) - 1) for pair in pairs]
        rounds = [one for pair in pairs for one in pair]
        print(
            f"  {profiler.name:44}{statistics.median(percents):+7.1f}%"
            f"{f'{min(percents):+.1f} to {max(percents):+.1f}':>16}"
            f"{1000 * statistics.mean(one.fixed_seconds for one in rounds):9.0f} ms"
            f"{100 * statistics.median(one.collector_share for one in rounds):10.1f}%"
            f"{max(one.collector_mib for one in rounds):6.0f} MiB"
            f"{statistics.median(one.file_bytes_per_second for one in rounds) / 1000:8.1f} kB/s",
            flush=True,
        )
