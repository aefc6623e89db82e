"""Times the requests of each page of the console, with many hosts online and many jobs on record."""

import argparse
import json
import re
import sqlite3
import ssl
import statistics
import sys
import tempfile
import time
import tomllib
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import quote

from fleet import show, wait_until
from ours import ENROLMENT
from scale import Swarm

GOAL_MS = 200
RUNS = 5
STACKS = 5000
ASSETS = Path(__file__).parent.parent / "controller" / "console"


class Browser:
    """Makes a page's requests one after another, on one connection. A browser overlaps some."""

    def __init__(self, fleet: Swarm, token: str | None = None) -> None:
        context = tomllib.loads(Path(fleet.environment["FLEETCAP_CONTEXT"]).read_text())
        trust = ssl.create_default_context(cadata=context["ca"])
        self.connection = HTTPSConnection(context["url"].removeprefix("https://"), context=trust)
        self.headers = {"Sec-Fetch-Site": "same-origin"}
        self.connection.request("POST", "/session", json.dumps({"token": token or context["token"]}), self.headers)
        with self.connection.getresponse() as reply:
            reply.read()
            self.headers["Cookie"] = reply.headers["Set-Cookie"].split(";")[0]

    def load(self, paths: list[str]) -> float:
        """Milliseconds. A path that does not begin with a slash is the API's."""
        began = time.perf_counter()
        for path in paths:
            address = path if path.startswith("/") else f"/api/v1/{path}"
            self.connection.request("GET", quote(address, safe="/?&=,*"), headers=self.headers)
            with self.connection.getresponse() as reply:
                body = reply.read()
                if reply.status != 200:
                    raise RuntimeError(f"{path}: {reply.status} {body[:300]!r}")
        return 1000 * (time.perf_counter() - began)

    def time(self, pages: dict[str, list[str]]) -> list[str]:
        """Prints each page's median and slowest load, and gives those whose median misses the goal."""
        missed = []
        for page, paths in pages.items():
            runs = [self.load(paths) for _ in range(RUNS)]
            print(f"  {page:48}{statistics.median(runs):10.1f}{max(runs):10.1f}", flush=True)
            if statistics.median(runs) > GOAL_MS:
                missed.append(page)
        return missed


def job_with_stacks(fleet: Swarm) -> str:
    """The swarm's files are not traces, so one real worker brings some."""
    folder = fleet.root / "real"
    folder.mkdir()
    stacks = (f"main;Shop.Area{n % 20}.Serve;Shop.Part{n % 300}.Call;Shop.Leaf{n}.Run {n % 50 + 1}\n" for n in range(STACKS))
    (folder / "cpu.folded").write_text("".join(stacks))
    (fleet.root / "recipes" / "stacks.toml").write_text(f'start.run = ["cp", "{folder}/cpu.folded", "{{out}}"]')
    fleet.start_worker("real", ENROLMENT)
    wait_until("the real worker", lambda: fleet.online() > len(fleet.hosts))
    fleet.capture("stacks", "name=real")
    return str(fleet.last["id"])


def copy_job(fleet: Swarm, job: str, copies: int) -> None:
    """Puts copies of a job of the host h0 on record, a minute apart, each on another host."""
    own = "replace({}, '{}', printf('x%011d', n))"
    elsewhere = f"replace({{}}, 'h0', 'h' || (n % {len(fleet.hosts)}))"
    changes = {
        "id": own.format("id", job),
        "job": own.format("job", job),
        "words": elsewhere.format(own.format("words", job)),
        **{column: f"{column} - 60000 * n" for column in ("created_at", "began_at", "ended_at")},
        **{column: elsewhere.format(column) for column in ("request", "scope", "host")},
    }
    with closing(sqlite3.connect(fleet.root / "controller" / "record.db", timeout=30)) as record:
        # In parts, so that the controller gets its turns to write.
        for first in range(1, copies + 1, 10_000):
            numbers = f"WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers LIMIT 10000)"
            for table in ("jobs", "scopes", "captures", "artifacts", "audit"):
                columns = [row[1] for row in record.execute(f"PRAGMA table_info({table})")]
                values = [changes.get(column, column) for column in columns]
                if table == "audit":
                    values[0] = "1000000 + n"
                key = "id" if table == "jobs" else "job"
                rows = f"SELECT {', '.join(values)} FROM numbers, {table} WHERE {key} = ? AND n <= {copies}"
                record.execute(f"INSERT INTO {table} {numbers} {rows} GROUP BY n ORDER BY n DESC", [job])
            record.commit()


def pages(fleet: Swarm, everywhere: str, stacks: str) -> dict[str, list[str]]:
    assets = [f"/console/{file.relative_to(ASSETS)}" for file in ASSETS.rglob("*.*") if file.suffix != ".html"]
    asked = ",".join(sorted(fleet.hosts)[:100])
    large = f"jobs/{everywhere}"
    return {
        "The console's own files": ["/", *assets, "whoami"],
        "Fleet": ["fleet?limit=50"],
        "Fleet, searched": ["fleet?limit=50&on=name=*9*"],
        "A host": ["fleet?on=name=h7", "jobs?limit=10&host=h7", "apps?on=name=h7"],
        "Apps, of 100 hosts": ["fleet?limit=100&only=online", f"apps?on=name in ({asked})"],
        "New capture": ["fleet/recipes?on=all"],
        "Jobs": ["jobs?limit=50"],
        "Jobs, in a state that none has": ["jobs?limit=50&state=cancelled"],
        "Jobs, searched for what none has": ["jobs?limit=50&search=nowhere"],
        "A job on every host": [f"{large}/captures"],
        "  its failed captures": [f"{large}/captures?only=failed"],
        "  its logs": [f"{large}/captures", f"{large}/logs?host=h0"],
        f"A report of {STACKS} stacks": [f"jobs/{stacks}/{part}" for part in ("captures", "report?format=summary", "report?format=html")],
        "New traces": ["traces?limit=15"],
        "Alerts": ["alerts?limit=50"],
        "Audit": ["audit?limit=100"],
    }


def measure(hosts: int, jobs: int) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="console-") as root, closing(Swarm(Path(root), hosts)) as fleet:
        began = time.perf_counter()
        fleet.start()
        fleet.job_everywhere()
        everywhere = fleet.last["id"]
        fleet.capture("small", "name=h0")
        copy_job(fleet, fleet.last["id"], jobs)
        stacks = job_with_stacks(fleet)
        show(f"Setting up {hosts} hosts and {jobs} jobs, s", time.perf_counter() - began)
        print(f"  {f'Page, in ms over {RUNS} loads':48}{'median':>10}{'slowest':>10}")
        missed = Browser(fleet).time(pages(fleet, everywhere, stacks))
        for on in ("name=h7", "role=none", "name!=h*"):
            token = fleet.cli("token", "create", re.sub(r"\W", "-", on), "--role", "viewer", "--on", on)["token"]
            missed += Browser(fleet, token).time({f"Jobs, with a token limited to {on}": ["jobs?limit=50"]})
        return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench console", description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000, metavar="N")
    parser.add_argument("--jobs", type=int, default=100_000, metavar="N")
    options = parser.parse_args()
    if slow := measure(options.hosts, options.jobs):
        sys.exit(f"Over {GOAL_MS} ms: {'; '.join(slow)}")
    print(f"Every page is under {GOAL_MS} ms.")
