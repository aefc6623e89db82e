"""Compares a report with a run's expectation, which is saved beside the run's artifacts."""

import re
from dataclasses import dataclass, field

from lib.fleet import Json


@dataclass(frozen=True)
class Expectation:
    """A run without `hosts` is healthy. `functions` and `kinds` are alternatives."""

    hosts: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    subject: str | None = None
    required_text: list[str] = field(default_factory=list)
    retention_root: str | None = None

    def __str__(self) -> str:
        parts = ["|".join(self.kinds), ",".join(self.hosts), "|".join(self.functions), self.subject]
        return " ".join(filter(None, parts)) or "no warning"


def contains_name(actual: str | None, expected: str) -> bool:
    """Ignores qualifiers and punctuation, so `catalog.(*Service).View` contains `Service.View`."""
    actual_words, expected_words = (" ".join(re.findall(r"\w+", text)) for text in (actual or "", expected))
    return f" {expected_words} " in f" {actual_words} "


def list_mismatches(expectation: Expectation, report: Json, heap_report: Json | None) -> list[str]:
    """Returns the names of the checks that failed."""
    if "error" in report:
        return [f"error: {report['error']}"]
    findings = report["findings"]
    if not expectation.hosts:
        has_warning = any(finding["severity"] != "info" for finding in findings)
        return ["false positive"] if has_warning else []
    if not findings or findings[0]["severity"] == "info":
        return ["not detected"]
    first = findings[0]
    checks = {
        "hosts": sorted(first["hosts"]) == sorted(expectation.hosts),
        "hosts in text": set(re.findall(r"\bweb-\d+", first["text"])) == set(first["hosts"]),
        "kind": first["kind"] in expectation.kinds,
        "function": not expectation.functions
        or any(contains_name(first["function"], function) for function in expectation.functions),
        "subject": expectation.subject is None or contains_name(first["subject"], expectation.subject),
        **{f"text lacks {text!r}": text in first["text"] for text in expectation.required_text},
    }
    if root := expectation.retention_root:
        heap_findings = (heap_report or {}).get("findings", [])
        checks["retention root"] = any(contains_name(finding["subject"], root) for finding in heap_findings)
    return [name for name, has_passed in checks.items() if not has_passed]


def format_findings(report: Json) -> str:
    """Formats the first finding, and the next two that are above `info`."""
    findings = report.get("findings", [])
    findings = findings[:1] + [finding for finding in findings[1:3] if finding["severity"] != "info"]
    rows = [[row["severity"], row["kind"], ",".join(row["hosts"]), row["function"], row["subject"]] for row in findings]
    return "; ".join(" ".join(filter(None, row)) for row in rows) or "no finding"


class Scoreboard:
    def __init__(self) -> None:
        self.results: dict[str, list[bool]] = {"incidents": [], "healthy runs": []}
        self.invalid_count = 0

    def add_run(self, name: str, expectation: Expectation, report: Json, heap_report: Json | None) -> None:
        mismatches = list_mismatches(expectation, report, heap_report)
        self.results["incidents" if expectation.hosts else "healthy runs"].append(not mismatches)
        status, reasons = ("FAIL", f" [{', '.join(mismatches)}]") if mismatches else ("pass", "")
        print(f"{status} {name}{reasons} | expected: {expectation} | found: {format_findings(report)}", flush=True)

    def add_invalid_run(self, name: str, reason: str) -> None:
        self.invalid_count += 1
        print(f"INVALID {name} | {reason}", flush=True)

    def print_totals(self) -> None:
        for name, results in self.results.items():
            if results:
                print(f"{name}: {sum(results)} of {len(results)} correct ({sum(results) / len(results):.0%})")
        if self.invalid_count:
            print(f"invalid runs, which are not scored: {self.invalid_count}")

    def has_met_targets(self) -> bool:
        incidents = self.results["incidents"]
        is_accurate = sum(incidents) >= 0.95 * len(incidents)
        return is_accurate and all(self.results["healthy runs"]) and not self.invalid_count
