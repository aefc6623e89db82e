"""Checks each view of a real capture against the JSON report of the same files."""

import json
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlparse


def read_report(url):
    return json.loads(Path(urlparse(url).path).with_suffix(".json").read_text())


def parse_count(text):
    return int(text.replace(",", ""))


def check_findings_open_their_evidence(page, url):
    findings = read_report(url)["findings"]
    page.open(url)
    assert len(page.list_texts(".finding")) == len(findings)
    for index, finding in enumerate(findings):
        page.click(f".finding:nth-child({index + 1}) > a")
        state, evidence = page.get_state(), finding["evidence"]
        assert state["finding"] == [str(index)] and len(page.list_texts(".finding[aria-current]")) == 1
        assert state.get("function", [None]) == [finding["function"]], (state, finding)
        assert not evidence or state["host"] == [evidence["host"]], (state, finding)
        if finding["kind"] == "exceptions":
            assert (page.get_text("nav [aria-current]"), state["metric"]) == ("Profile", ["exceptions"])


def check_profile(page, url):
    report = read_report(url)
    page.open(url + "#code=all")
    assert page.get_status() == f"{report['ranked_samples']:,} samples"
    hottest = report["functions"][0]
    assert [f"{hottest['self']:,}", hottest["name"]] in [row[2:] for row in page.read_table("Functions")]
    page.click("button", "Inverted")
    assert page.describe_frame(1, 0.001)[1].endswith(f": {hottest['self']:,} samples")

    page.open(url + "#metric=exceptions&search=Charge")
    page.click("[aria-label='Next match']")
    assert page.list_frames(0.001)[-2:] == ["Shop.Checkout.Charge", "Shop.PaymentDeclinedException"]
    page.click("button", "Callers")
    assert page.list_frames(0.001)[0] == "Shop.Checkout.TryToPay"


def check_timeline(page, url):
    report = read_report(url)
    page.open(url + "#metric=exceptions")
    # A range from edge to edge has every exception, so each one has its time.
    page.drag_range(0.002, 0.998)
    assert "range" in page.get_state() and page.get_status() == f"{report['exceptions']:,}"

    page.open_view("Timeline")
    assert {"CPU time", "Exceptions", "CPU cores", "Memory"} <= set(page.list_texts(".timelines option"))
    start_time = datetime.strptime(page.get_text(".timelines .status-line .hint")[:24], "From %Y-%m-%d %H:%M:%S")
    mark_offset = report["timeline"]["marks"][0]["time_ms"] // 1000 - start_time.replace(tzinfo=UTC).timestamp()
    x = page.get_timeline_x((mark_offset + 0.5) / int(page.get_state()["range"][0].removeprefix("0-")))
    assert "Mark: deploy" in page.read_tooltip(".timeline canvas", (x, 10))


def check_hosts(page, url):
    hosts = read_report(url)["hosts"]
    page.open(url)
    sample_counts = {row[0]: row[2] for row in page.read_table("Share on each host")}
    assert sample_counts == {host["name"]: f"{host['ranked_samples']:,}" for host in hosts}
    page.open_view("Hosts")
    name, description, _ = page.read_tooltip(".matrix > .pane canvas", (20, 36))
    host = description.split(":")[0]
    assert description.endswith(f"of {sample_counts[host]} samples")
    page.perform_pointer(".matrix > .pane canvas", [(20, 36)])
    assert page.get_state() == {"host": [host], "against": ["others"], "function": [name]}


def check_threads(page, url):
    groups = read_report(url)["thread_groups"]
    page.open(url + "#code=all")
    page.open_view("Threads")
    thread_count = sum(group["thread_count"] for group in groups)
    assert page.get_status("Thread count").startswith(f"{thread_count} threads in {len(groups)} groups")
    page.press("/", "WaitForDelivery")
    waiting_groups = [group for group in groups if "Shop.Warehouse.WaitForDelivery" in group["frames"]]
    frames = sorted(frame for group in waiting_groups for frame in group["frames"])
    assert frames and sorted(page.list_texts("article .frame")) == frames
    page.click("label", "Application code")
    assert "Shop.Warehouse.WaitForDelivery" in page.list_texts("article .stack > .application")


def check_requests_and_dependencies(page, url):
    report = read_report(url)
    page.open(url)
    page.open_view("Requests")
    finished_counts = {route["route"]: route["finished"] for route in report["requests"]}
    assert {row[0]: parse_count(row[-3]) for row in page.read_table("Routes")} == finished_counts
    page.click("td button", "GET /fast")
    assert sum(parse_count(row[-2]) for row in page.read_table("On each host")) == finished_counts["GET /fast"]

    page.open_view("Dependencies")
    call = next(call for call in report["dependencies"] if call["kind"] == "http")
    index = [row[:2] for row in page.read_table("Outbound calls")].index([call["endpoint"], "http"])
    page.click(f"table[aria-label='Outbound calls'] tbody tr:nth-child({index + 1}) button")
    [row] = page.read_table("On each host")
    assert (row[0], parse_count(row[-3])) == (call["slowest_host"], call["finished"])


def check_details(page, url):
    page.open(url)
    page.open_view("Details")
    assert ["Shop.Checkout.Charge", "Shop.PaymentDeclinedException"] in [r[1:3] for r in page.read_table("Exceptions")]
    page.click("td button", "Shop.Checkout.Charge")
    assert page.get_status().startswith("Callers of Checkout.Charge")


def check_retention_paths(page, url):
    url = url.replace("report.html", "heap.html")
    largest_path = read_report(url)["retention"][0]
    page.open(url)
    page.open_view("Memory")
    page.click("table[aria-label='Retention paths'] th button", "Objects")
    steps = page.list_texts("tr:first-child .path li")
    assert (steps[0], steps[-1], len(steps)) == ("static catalog", "Product", len(largest_path["path"]) + 1)
    assert page.read_table("Retention paths")[0][:2] == [f"{largest_path['retained_bytes'] / 1e6:.1f} MB", "50,000"]
