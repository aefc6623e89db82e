"""Checks the views of real ETL traces against their JSON reports."""

from captured import parse_count, read_report


def check_request_tables(page, url):
    report = read_report(url)
    page.open(url)
    page.open_view("Requests")
    slowest = report["slowest_requests"][0]
    assert page.read_table("Slowest requests")[0][1:3] == [
        str(slowest["status"]),
        f"{slowest['method']} {slowest['path']}",
    ]
    # The publisher of the trace counts 291 requests.
    assert sum(parse_count(row[0]) for row in page.read_table("Status codes")) == 291


def check_samples(page, url):
    url = url.replace("report.html", "samples.html")
    report = read_report(url)
    page.open(url + "#code=all")
    assert page.get_status() == f"{report['ranked_samples']:,} samples"
    hottest = report["functions"][0]
    assert [f"{hottest['self']:,}", hottest["name"]] in [row[2:] for row in page.read_table("Functions")]
