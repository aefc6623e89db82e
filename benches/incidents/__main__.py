"""Injects incidents into services on a loopback fleet, and scores the first finding of `fleetcap diagnose`.

Exits 1 if fewer than 95% of the incidents are correct, a healthy run has a warning, or a run is invalid.
"""

import argparse
import os
import sys
from fnmatch import fnmatch
from pathlib import Path

from accuracy import ScenarioRunner, replay_run
from costs import measure_overhead, measure_report_latency
from lib.fleet import check_binaries, create_fleet
from runtimes import RUNTIMES, build_service
from scenarios import draw_scenarios
from scoring import Scoreboard
from testbed import Testbed

MAX_DURATION = 90
# Allowed for each run, beyond its recording: starting and warming up services, and reporting.
RUN_TIMEOUT_MARGIN = 120


def parse_duration(text: str) -> int:
    if not (text.endswith("s") and text[:-1].isdigit() and int(text[:-1]) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds, such as 10s")
    return int(text[:-1])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench incidents", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="selects hosts, load and magnitudes (default: 1)")
    add("--only", action="append", metavar="GLOB", help="run names, or runtimes for a measurement; repeatable")
    add("--quick", action="store_true", help="a few incidents at their largest magnitude, for CI")
    add("--healthy", type=int, metavar="N", help="the number of healthy runs (default: one for each runtime)")
    add("--for", dest="duration", type=parse_duration, metavar="TIME", help="default: 10s, or 6s with --quick")
    add("--recipe", help="score this recipe's report instead of that of diagnose")
    add("--rounds", type=int, default=5, metavar="N", help="of --overhead or --report-latency (default: 5)")
    add("--keep", type=Path, metavar="DIR", help="save each run's artifacts and expectation in DIR/NAME")
    add(
        "--binaries",
        type=Path,
        default=os.environ.get("FLEETCAP_BINARIES"),
        metavar="DIR",
        help="has fleetcap and fleetcap-worker (default: $FLEETCAP_BINARIES, or a static build)",
    )
    add = parser.add_argument_group("other modes").add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="list the runs")
    add("--replay", type=Path, metavar="DIR", help="score the runs that --keep saved, with `fleetcap report`")
    add("--hold", type=parse_duration, metavar="TIME", help="keep the first selected run's fleet up, with its fault")
    add("--overhead", action="store_true", help="measure the application's CPU time per request")
    add("--report-latency", action="store_true", help="measure from the end of recording to the report, on 20 hosts")
    arguments = parser.parse_args()
    arguments.duration = arguments.duration or (6 if arguments.quick else 10)
    if arguments.duration > MAX_DURATION:
        parser.error(f"--for {arguments.duration}s exceeds the maximum of {MAX_DURATION}s")
    if arguments.rounds < 1:
        parser.error(f"--rounds {arguments.rounds} must be at least 1")
    if arguments.healthy is None:
        arguments.healthy = 1 if arguments.quick else len(RUNTIMES)
    return arguments


def select_names(names: list[str], globs: list[str] | None) -> list[str]:
    selected_names = [name for name in names if any(fnmatch(name, glob) for glob in globs or ["*"])]
    if not selected_names:
        sys.exit(f"--only {globs} matches none of: {', '.join(names)}")
    return selected_names


def replay_runs(arguments: argparse.Namespace, scoreboard: Scoreboard) -> None:
    names = sorted(path.parent.name for path in arguments.replay.glob("*/expectation.json"))
    if not names:
        sys.exit(f"--replay {arguments.replay} has no */expectation.json: name a directory that --keep wrote")
    binaries = check_binaries(arguments.binaries)
    for name in select_names(names, arguments.only):
        replay_run(arguments.replay / name, binaries, scoreboard)


def measure_costs(arguments: argparse.Namespace) -> None:
    measure = measure_overhead if arguments.overhead else measure_report_latency
    runtimes = select_names(list(RUNTIMES), arguments.only or (None if arguments.overhead else [RUNTIMES[0]]))
    binaries = check_binaries(arguments.binaries)
    for runtime in runtimes:
        build_service(runtime)
    timeout = len(runtimes) * (2 * arguments.rounds + 1) * (arguments.duration + RUN_TIMEOUT_MARGIN)
    with create_fleet(timeout) as fleet:
        testbed = Testbed(fleet, binaries)
        for runtime in runtimes:
            measure(testbed, runtime, arguments.duration, arguments.rounds)


def run_scenarios(arguments: argparse.Namespace, scoreboard: Scoreboard) -> None:
    scenarios = draw_scenarios(arguments.seed, arguments.healthy, arguments.quick)
    names = select_names([scenario.name for scenario in scenarios], arguments.only)
    scenarios = [scenario for scenario in scenarios if scenario.name in names]
    if arguments.list:
        print("\n".join(names))
        return
    for name in names:
        if arguments.keep and (arguments.keep / name).exists():
            sys.exit(f"--keep: {arguments.keep / name} exists; remove it, or name another directory")
    binaries = check_binaries(arguments.binaries)
    for scenario in scenarios:
        build_service(scenario.runtime)
    with create_fleet(len(scenarios) * (arguments.duration + RUN_TIMEOUT_MARGIN) + (arguments.hold or 0)) as fleet:
        runner = ScenarioRunner(Testbed(fleet, binaries), arguments.duration, arguments.recipe)
        if arguments.hold:
            runner.hold_scenario(scenarios[0], arguments.hold)
            return
        for scenario in scenarios:
            runner.run_scenario(scenario, (arguments.keep or fleet.root / "runs") / scenario.name, scoreboard)


def main() -> int:
    arguments, scoreboard = parse_arguments(), Scoreboard()
    if Path("/etc/resolv.conf").read_text() != Path(__file__).with_name("resolv.conf").read_text():
        sys.exit("/etc/resolv.conf is not the benchmark's: run `scripts/bench incidents`, which isolates the network")
    if arguments.replay:
        replay_runs(arguments, scoreboard)
    elif arguments.overhead or arguments.report_latency:
        measure_costs(arguments)
    else:
        run_scenarios(arguments, scoreboard)
    scoreboard.print_totals()
    return 0 if scoreboard.has_met_targets() else 1


if __name__ == "__main__":
    sys.exit(main())
