"""Scenarios that start, view, repeat and stop jobs: jobs.py SCENARIO CHROMIUM."""

import re
import tarfile

from helpers import (
    PHONE,
    assert_fits_width,
    find_row,
    press_with_keyboard,
    run_cli,
    sign_in_with_new_token,
    submit_dialog,
    wait_until,
)
from playwright.sync_api import expect
from visit import HOME, LINK, button, follow, open_page, run_scenario


def open_signed_in(browser, path, **options):
    page = open_page(browser, LINK, **options)
    expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
    page.goto(HOME + path)
    return page


def run_job(arguments):
    return run_cli(f"capture {arguments} --on role=web --for 0s --yes")["id"]


def diagnose_selection(browser):
    page = open_signed_in(browser, "")
    button(page, "Diagnose all hosts").click()
    expect(page.get_by_role("dialog")).to_contain_text("web-1, web-3")
    button(page, "Cancel").click()
    assert run_cli("jobs") == []

    page.get_by_role("searchbox").fill("web-1")
    page.keyboard.press("Enter")
    press_with_keyboard(page, button(page, "Diagnose these hosts"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("diagnose")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("web-1", use_inner_text=True)
    job = run_cli("status last")
    assert (job["state"], job["for"], [capture["host"] for capture in job["captures"]]) == (
        "succeeded",
        "15s",
        ["web-1"],
    )

    follow(page, "Logs")
    expect(page.locator("pre")).to_contain_text("start: fleetcap internal collect diagnose")
    expect(page.locator("pre")).not_to_contain_text("{fleetcap}")


def navigate_report(browser):
    baseline_id, unreadable_id, job_id = run_job("profile"), run_job("note"), run_job("profile")
    page = open_signed_in(browser, f"jobs/{unreadable_id}", viewport={"width": 1600, "height": 900})
    expect(page.get_by_role("link", name="Captures")).to_have_attribute("aria-current", "page")

    follow(page, "Jobs", "Jobs")
    follow(page, job_id)
    frame, viewer = page.locator("iframe"), page.frame_locator("iframe").locator("body")
    expect(viewer).to_contain_text("web-3", use_inner_text=True)
    box = frame.bounding_box()
    assert (box["x"], box["width"], round(box["y"] + box["height"])) == (0, 1600, 900), box
    press_with_keyboard(page, button(page, "Full window"))
    assert frame.bounding_box() == {"x": 0, "y": 0, "width": 1600, "height": 900}
    page.keyboard.press("Enter")
    assert frame.bounding_box() == box

    viewer.evaluate("() => { window.isFirstLoad = true; }")
    button(viewer, "Inverted").click()
    page.evaluate("postMessage({ type: 'fleetcap-view', state: 'mode=callers' }, '*')")
    expect(page).to_have_url(f"{HOME}jobs/{job_id}#mode=inverted")
    assert viewer.evaluate("() => window.isFirstLoad")
    colleague = sign_in_with_new_token(browser, "ann --role operator", page.url.removeprefix(HOME), viewport=PHONE)
    expect(button(colleague.frame_locator("iframe"), "Inverted")).to_have_attribute("aria-pressed", "true")
    assert_fits_width(colleague)

    press_with_keyboard(page, button(page, "Compare"), "Shift+Tab")
    choices = page.get_by_role("dialog").locator(".choices a")
    expect(choices).to_contain_text([baseline_id, unreadable_id])
    page.get_by_role("searchbox").fill(baseline_id)
    page.keyboard.press("Enter")
    expect(choices).to_have_count(1)
    press_with_keyboard(page, choices)
    expect(button(page, f"Baseline: {baseline_id}")).to_be_visible()
    expect(frame).to_have_attribute("src", re.compile(f"baseline={baseline_id}"))
    expect(viewer).to_contain_text("baseline", ignore_case=True, use_inner_text=True)

    button(page, "Filter").click()
    submit_dialog(page, "Apply", {"on": "name=web-1"})
    expect(frame).to_have_attribute("src", re.compile(f"on=name%3Dweb-1&baseline={baseline_id}"))
    button(page, "Export").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Folded stacks").click()
    assert sorted(download.value.path().read_text().splitlines()) == ["main;copy 400", "main;parse 600"]


def repeat_job(browser):
    options = "--snapshot-every 7s --stop-timeout 21s --start-within 50s --together --sample 1 --set text=again"
    job_id = run_job(f"note {options}")
    page = open_signed_in(browser, f"jobs/{job_id}/captures", viewport={"width": 1280, "height": 500})
    follow(page, "Run again", "New capture")
    expect(page.get_by_label("Snapshot interval")).to_have_value("7s")

    # The browser scrolls to the empty field from the bottom of the form.
    hosts = page.locator("[name=on]")
    hosts.fill("")
    press_with_keyboard(page, button(page, "Review the plan"))
    expect(hosts).to_be_focused()
    assert_below_bar(page, hosts)
    # A field that is behind the bar counts as visible, unless the page has scroll padding.
    hosts.evaluate("(field) => { field.blur(); scrollBy(0, field.getBoundingClientRect().top - 5); }")
    hosts.evaluate("(field) => field.form.requestSubmit()")
    assert_below_bar(page, hosts)

    hosts.fill("role=web")
    button(page, "Review the plan").click()
    submit_dialog(page, "Start")
    expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    first_request, second_request = (
        page.request.get(f"{HOME}api/v1/jobs/{reference}/captures").json()["request"] for reference in (job_id, "last")
    )
    assert run_cli("status last")["id"] != job_id
    assert {**second_request, "consent": None} == {**first_request, "consent": None}, (first_request, second_request)
    assert second_request["snapshot_every"] == "7s"


def assert_below_bar(page, control):
    bar = page.locator("#bar").bounding_box()
    assert control.bounding_box()["y"] >= bar["y"] + bar["height"], control.bounding_box()


def manage_files(browser):
    job_id = run_job("profile")
    path = f"jobs/{job_id}/files"
    operator = sign_in_with_new_token(browser, "ann --role operator", path, viewport=PHONE)
    with operator.expect_download() as download:
        operator.get_by_role("link", name="Download all").click()
    assert download.value.suggested_filename == f"{job_id}.tar"
    with tarfile.open(download.value.path()) as archive:
        [page_name] = [name for name in archive.getnames() if re.fullmatch(f"{job_id}/web-3/.*page.html", name)]
        assert archive.extractfile(page_name).read() == b"<script>alert(1)</script>\n"
        assert len(archive.getnames()) == 5
    expect(button(operator, "Delete the files")).to_have_count(0)
    assert_fits_width(operator)

    page = open_signed_in(browser, path)
    expect(button(page, "Delete the files")).to_be_visible()
    button(operator, "Keep the files").click()
    expect(button(page, "Delete the files")).to_have_count(0)
    expect(button(operator, "Keep the files")).to_have_count(0)
    expect(button(operator, "Release the files")).to_have_count(0)
    button(page, "Release the files").click()
    submit_dialog(page, "Release the files")

    button(page, "Delete the files").click()
    button(page, "Cancel").click()
    assert run_cli("status last")["captures"][0]["artifacts"]
    press_with_keyboard(page, button(page, "Delete the files"))
    submit_dialog(page, "Delete the files")
    expect(page.get_by_text("The files were deleted", exact=True)).to_be_visible()
    expect(page.locator(".heading .actions > *")).to_have_text(["Run again"])
    assert not run_cli("status last")["captures"][0]["artifacts"]

    follow(operator, "Run again", "New capture")
    button(operator, "Review the plan").click()
    submit_dialog(operator, "Disable APM and start")
    expect(operator.locator("iframe")).to_be_visible()
    button(operator, "Delete the files").click()
    submit_dialog(operator, "Delete the files")
    expect(operator.get_by_role("link", name="Captures")).to_have_attribute("aria-current", "page")


def stop_all_jobs(browser):
    shared_id = run_cli("capture profile --on role=web --for 10m --yes --detach")["id"]
    scoped_id = run_cli("capture note --on name=web-1 --for 10m --detach")["id"]
    page = open_signed_in(browser, "")
    expect(page.get_by_role("heading", name="APM is off on 2 hosts")).to_be_visible()
    # Only a probe tells a scoped token which job holds the switch.
    wait_until(lambda: page.request.get(f"{HOME}api/v1/apm").json()[0]["switches"][0]["job"] == shared_id)

    operator = sign_in_with_new_token(browser, "ann --role operator --on name=web-1", "jobs")
    button(operator, "Stop all jobs").click()
    submit_dialog(operator, "Stop all jobs")
    expect(operator.get_by_role("dialog", name="Stopping 1 job.")).to_contain_text(f"{shared_id} is out of scope")
    assert [run_cli(f"status {job_id}")["stopped"] for job_id in (shared_id, scoped_id)] == [False, True]

    follow(page, "Jobs", "Jobs")
    press_with_keyboard(page, button(page, "Stop all jobs"))
    submit_dialog(page, "Stop all jobs")
    expect(find_row(page, shared_id)).to_contain_text("succeeded")
    assert [host["state"] for host in run_cli("apm status --check")] == ["on", "on"]


run_scenario(globals())
