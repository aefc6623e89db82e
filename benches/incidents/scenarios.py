"""Draws each run's fleet size, load, affected hosts and magnitude from the seed and the run's name."""

import random
from dataclasses import dataclass

from catalog import INCIDENTS, Fault, Incident, Scope
from runtimes import RUNTIMES

MEAN_REQUEST_RATE = 30


@dataclass(frozen=True)
class Scenario:
    name: str
    runtime: str
    request_rates: dict[str, float]
    fault: Fault | None = None
    affected_hosts: tuple[str, ...] = ()
    magnitude: float = 0


def list_host_names(host_count: int) -> list[str]:
    return [f"web-{number}" for number in range(1, host_count + 1)]


def draw_incident_scenario(incident: Incident, seed: int, is_quick: bool) -> Scenario:
    generator = random.Random(f"{seed}/{incident.name}")
    host_count = 3 if is_quick else generator.choice((3, 4))
    host_count, affected_count = {
        Scope.ONE_OF_MANY: (host_count, 1),
        Scope.TWO_OF_MANY: (5, 2),
        Scope.SINGLE_HOST: (1, 1),
        Scope.ALL_HOSTS: (3, 3),
    }[incident.scope]
    hosts = list_host_names(host_count)
    request_rates = {host: MEAN_REQUEST_RATE * generator.uniform(0.7, 1.3) for host in hosts}
    affected_hosts = tuple(sorted(generator.sample(hosts, affected_count)))
    magnitude = 1 if is_quick else generator.random()
    return Scenario(incident.name, incident.runtime, request_rates, incident.fault, affected_hosts, magnitude)


def draw_healthy_scenario(index: int, seed: int, is_quick: bool) -> Scenario:
    """The busiest host has 2 to 6 times the load of the least busy."""
    runtime = RUNTIMES[index % len(RUNTIMES)]
    name = f"{runtime}-healthy-{index // len(RUNTIMES) + 1}"
    generator = random.Random(f"{seed}/{name}")
    hosts = list_host_names(3 if is_quick else generator.choice((1, 3, 3, 4, 4, 4)))
    factors = [generator.uniform(1.4, 2.4), generator.uniform(0.4, 0.7)]
    factors = [*factors, *(generator.uniform(0.7, 1.4) for _ in hosts)][: len(hosts)]
    generator.shuffle(factors)
    request_rates = {host: MEAN_REQUEST_RATE * factor for host, factor in zip(hosts, factors, strict=True)}
    return Scenario(name, runtime, request_rates)


def draw_scenarios(seed: int, healthy_count: int, is_quick: bool) -> list[Scenario]:
    """Returns the scenarios grouped by runtime, so that consecutive runs reuse the services."""
    incidents = [incident for incident in INCIDENTS if incident.is_quick or not is_quick]
    scenarios = [draw_healthy_scenario(index, seed, is_quick) for index in range(healthy_count)]
    scenarios += [draw_incident_scenario(incident, seed, is_quick) for incident in incidents]
    return sorted(scenarios, key=lambda scenario: RUNTIMES.index(scenario.runtime))
