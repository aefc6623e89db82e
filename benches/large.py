"""Brings one very large artifact from a host to the user's folder, and shows each side's peak memory."""

import argparse
import filecmp
import resource
import tempfile
from contextlib import closing
from pathlib import Path

from fleet import LARGE, peak_mib, show, timed
from ours import Fleetcap


def measure(gigabytes: int) -> None:
    with tempfile.TemporaryDirectory(prefix="large-") as root, closing(Fleetcap(Path(root), 1)) as fleet:
        source = fleet.root / "h0" / LARGE
        with source.open("wb") as sparse:
            sparse.truncate(gigabytes * 10**9)
        fleet.start()
        show("From the host to the controller, s", timed(lambda: fleet.capture("transfer", "all")))
        show("From the controller to a folder, s", timed(lambda: fleet.cli("download", "last", "--out", "out")))
        if not filecmp.cmp(source, fleet.root / "out" / "h0" / "start" / LARGE, shallow=False):
            raise RuntimeError("the download differs from the host's file")
        show("The worker's peak memory, MiB", peak_mib(fleet.agents[0]))
        show("The controller's, MiB", peak_mib(fleet.controller))
        show("The CLI's, at most, MiB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench large", description=__doc__)
    parser.add_argument("--gigabytes", type=int, default=10, metavar="N")
    measure(parser.parse_args().gigabytes)
