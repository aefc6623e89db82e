"""Uses the console as a person would: visit.py SCENE CHROMIUM, with a sign-in link in $LINK."""

import os
import re
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
LINK = os.environ["LINK"]
HOME = LINK.split("#")[0]
faults = []


def open_page(browser, address, **options):
    context = browser.new_context(ignore_https_errors=True, **options)
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(f"a script ran: {dialog.message}"))
    page.on("request", lambda sent: sent.url.startswith(HOME) or faults.append(f"fetched {sent.url}"))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.goto(address)
    return page


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def follow(page, name, title=None):
    page.get_by_role("link", name=name).first.click()
    expect(page.locator("#page")).not_to_have_attribute("aria-busy", "true")
    if title:
        expect(page.get_by_role("heading", level=1)).to_contain_text(title)


def answer(page, action, **values):
    button(page, action).click()
    dialog = page.get_by_role("dialog")
    for label, value in values.items():
        dialog.get_by_label(label).fill(value)
    button(dialog, action).click()
    expect(dialog).to_have_count(0)


def all_three(page, state):
    expect(page.locator("tbody").get_by_text(state, exact=True)).to_have_count(3)


def capture(browser):
    page = open_page(browser, LINK)
    expect(page.get_by_text("for every host that has a switch (3)")).to_be_visible()
    assert page.url == HOME and page.evaluate("document.cookie") == ""
    start(page)
    job = page.url
    steer(page)
    read(page)
    page.get_by_role("button", name="Signed in as").click()
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    look_on(browser, job)


def start(page):
    follow(page, "role=web")
    follow(page, "Capture on these hosts", "New capture")
    page.get_by_role("radio", name=re.compile("^profile")).check()
    page.get_by_label("note").fill("a mistake")
    button(page, "Reset to defaults").click()
    expect(page.get_by_label("note")).to_have_value("none")
    page.get_by_role("combobox", name="level").select_option("deep")
    page.get_by_label("Ticket").fill("INC-7")
    page.get_by_label("Record for").fill("soon")
    button(page, "Review the plan").click()
    expect(page.get_by_role("alert")).to_contain_text("is not a duration")
    page.get_by_label("Record for").fill("10m")
    button(page, "Review the plan").click()
    expect(page.get_by_role("dialog")).to_contain_text("APM is disabled on each host for about 10m")
    assert page.request.get(HOME + "api/v1/jobs").json() == []
    button(page, "Disable APM and start").click()
    all_three(page, "recording")


def steer(page):
    job = page.url
    follow(page, "Fleet", "Fleet")
    expect(page.get_by_role("heading", name="APM is off on 3 hosts")).to_be_visible()
    expect(page.get_by_role("row", name=re.compile("web-2 off Job .* disabled APM Restore deadline"))).to_be_visible()
    follow(page, job.split("/")[-1], "profile")
    button(page, "Snapshot").click()
    expect(page.get_by_role("link", name="Files 6")).to_be_visible()
    answer(page, "Mark", Text="<img src=x> deploy")
    expect(page.get_by_role("listitem")).to_contain_text("<img src=x> deploy")
    answer(page, "Extend", By="1m")
    button(page, "Pause").click()
    all_three(page, "paused")
    button(page, "Resume").click()
    all_three(page, "recording")
    answer(page, "Stop")
    expect(page.get_by_role("link", name="Report")).to_have_attribute("aria-current", "page")
    follow(page, "Captures")
    all_three(page, "succeeded")
    all_three(page, "restored")
    expect(page.get_by_text("APM in its original state")).to_be_visible()


def read(page):
    follow(page, "Logs")
    expect(page.locator("pre").first).to_contain_text("<img src=x> attached at deep with none")
    expect(page.locator("#page img")).to_have_count(0)
    follow(page, "Files")
    with page.expect_download() as saved:
        page.get_by_role("link", name="page.html").first.click()
    assert Path(saved.value.path()).read_text() == "<script>alert(1)</script>\n"

    follow(page, "Report")
    report = page.frame_locator("iframe")
    expect(report.locator(".findings")).to_contain_text("web-3")
    expect(report.get_by_role("button", name="<img src=x>spin")).to_be_visible()
    assert report.locator("body").evaluate("() => origin") == "null"
    button(page, "Compare").click()
    follow(page, "Compare web-3 with other hosts")
    expect(report.locator(".findings")).to_contain_text("spin grew most")

    follow(page, "Artifacts", "Artifacts")
    expect(page.get_by_role("link", name="12 files")).to_be_visible()
    follow(page, "web-1", "web-1")
    expect(page.get_by_role("cell", name="INC-7")).to_be_visible()
    follow(page, "Jobs", "Jobs")
    for words, found in [("inc-8", "No results"), ("inc-7 web-2", "3 of 3 ok")]:
        page.get_by_role("searchbox").fill(words)
        page.keyboard.press("Enter")
        expect(page.get_by_text(found)).to_be_visible()
    follow(page, "Audit", "Audit")
    expect(page.get_by_role("cell", name="job.extend")).to_be_visible()


def look_on(browser, job):
    """A viewer on a phone, who first tries the link that was used."""
    page = open_page(browser, LINK, viewport={"width": 375, "height": 700})
    expect(page.get_by_text("A link works once")).to_be_visible()
    page.goto(job)
    page.get_by_label("Token").fill(os.environ["VIEWER"])
    button(page, "Sign in").click()
    all_three(page, "succeeded")
    expect(page.get_by_role("link", name=re.compile("New capture|Run again|Download all|Audit|Tokens|Log$"))).to_have_count(0)
    for name, words in [("Report", "needs the role operator"), ("Artifacts", "cpu.folded"), ("Fleet", "web-3")]:
        follow(page, name)
        expect(page.locator("#page")).to_contain_text(words)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
    page.goto(HOME + "audit")
    expect(page.locator("#page")).to_contain_text("needs the role admin")


def keyboard(browser):
    page = open_page(browser, LINK)

    def press(target):
        expect(target).to_be_visible()
        for _ in range(60):
            if target.evaluate("(element) => element === document.activeElement"):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {target}")

    press(page.get_by_role("link", name="Capture", exact=True))
    expect(page.get_by_role("radio", name=re.compile("^process"))).to_be_checked()
    press(button(page, "Review the plan"))
    expect(page.get_by_role("dialog")).to_contain_text("APM is not changed")
    press(button(page, "Start"))
    expect(page.get_by_text("Recording,")).to_be_visible()
    press(button(page, "Stop"))
    press(button(page.get_by_role("dialog"), "Stop"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")


def run_scenario(scenarios):
    """Runs the function in `scenarios` that the command line names."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        # A context's `ignore_https_errors` does not apply to a download that opens a new connection.
        arguments = [loopback_only, "--ignore-certificate-errors"]
        chromium = playwright.chromium.launch(executable_path=sys.argv[2], args=arguments)
        try:
            scenarios[sys.argv[1]](chromium)
        except Exception:
            for context in chromium.contexts:
                print(context.pages[0].url, context.pages[0].inner_text("body"), faults, sep="\n", file=sys.stderr)
            raise
        assert not faults, faults


if __name__ == "__main__":
    run_scenario(globals())
