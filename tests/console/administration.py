"""Scenarios that manage hosts, tokens and flight recorders: administration.py SCENARIO CHROMIUM."""

import os
import re
import subprocess
from pathlib import Path

from helpers import (
    PHONE,
    assert_fits_width,
    find_row,
    press_with_keyboard,
    run_cli,
    sign_in,
    sign_in_with_new_token,
    submit_dialog,
)
from playwright.sync_api import expect
from visit import HOME, LINK, button, follow, open_page, run_scenario


def add_host(browser):
    page = open_page(browser, LINK)
    press_with_keyboard(page, button(page, "Add a host"))
    page.get_by_label("Labels").fill("db")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("use NAME=VALUE")
    submit_dialog(page, "Create join token", {"labels": "role=db, zone=b", "name": "databases"})
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("is a loopback address")
    expect(dialog).to_contain_text("Waiting for the host")

    # The displayed command runs unchanged. The worker's other settings come from the environment.
    environment = {
        "PATH": f"{Path(os.environ['FLEETCAP']).parent}:{os.environ['PATH']}",
        "FLEETCAP_NAME": "db-1",
        "FLEETCAP_DATA_DIR": str(Path("db-1").absolute()),
    }
    command = dialog.get_by_role("group", name="Linux").inner_text()
    worker = subprocess.Popen(["env", *command.split()], env=environment)
    try:
        expect(dialog).to_contain_text("1 host enrolled")
        button(dialog, "Close").click()
        expect(page.get_by_role("row").filter(has_text="role=db")).to_contain_text(re.compile("db-1.*online.*zone=b"))
        follow(page, "Doctor", "Doctor")
        expect(find_row(page, "hosts").last).to_contain_text("3 of 3 online")
        expect(find_row(page, "database")).to_contain_text("accepts writes")
    finally:
        worker.terminate()
        worker.wait()
    run_cli("hosts remove db-1 --yes")
    press_with_keyboard(page, button(page, "Run again"))
    expect(find_row(page, "hosts").last).to_contain_text("2 of 2 online")

    viewer = sign_in_with_new_token(browser, "ann --role viewer --on name=web-1", "doctor", viewport=PHONE)
    expect(find_row(viewer, "hosts")).to_contain_text("1 of 1 online")
    expect(find_row(viewer, "database")).to_have_count(0)
    assert_fits_width(viewer)

    follow(page, "Tokens", "Tokens")
    expect(find_row(page, "databases")).to_contain_text("0 uses left")
    button(find_row(page, "databases"), "Revoke").click()
    submit_dialog(page, "Revoke")
    expect(find_row(page, "databases")).to_have_count(0)


def manage_tokens(browser):
    page = open_page(browser, LINK, viewport=PHONE, permissions=["clipboard-read", "clipboard-write"])
    follow(page, "Tokens", "Tokens")
    press_with_keyboard(page, button(page, "New token"))
    submit_dialog(page, "Create token", {"name": "ci", "role": "admin", "on": "name=web-1", "recipes": "note, profile"})
    secret = page.get_by_role("group", name="Token").inner_text()
    press_with_keyboard(page, button(page, "Copy: Token"))
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == secret
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    expect(find_row(page, "ci")).to_contain_text(re.compile("admin.*name=web-1.*note, profile"))
    assert secret not in page.content() + page.url + page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    assert_fits_width(page)

    scoped = sign_in(browser, secret)
    expect(find_row(scoped, "web-1").get_by_role("link", name="Capture")).to_be_visible()
    expect(find_row(scoped, "web-3")).to_have_count(0)
    expect(scoped.get_by_role("button", name=re.compile("Diagnose|Add a host"))).to_have_count(0)
    expect(scoped.get_by_role("link", name="Tokens")).to_have_count(0)
    follow(scoped, "Recorders", "Flight recorders")
    expect(button(scoped, "New recorder")).to_be_visible()
    scoped.goto(HOME + "tokens")
    expect(scoped.locator("#page")).to_contain_text("requires an unscoped admin token")

    press_with_keyboard(page, button(find_row(page, "ci"), "Revoke"))
    submit_dialog(page, "Revoke")
    expect(find_row(page, "ci")).to_have_count(0)
    follow(scoped, "Fleet", "Sign in")


def manage_recorders(browser):
    page = open_page(browser, LINK)
    follow(page, "Recorders", "Flight recorders")
    press_with_keyboard(page, button(page, "New recorder"))
    expect(page.get_by_role("option", name="note")).to_have_count(1)
    expect(page.get_by_role("option", name="profile")).to_have_count(0)
    submit_dialog(page, "Create", {"name": "notes", "on": "name=web-1", "recipe": "note", "set.text": "first"})
    row = find_row(page, "notes")
    expect(row).to_contain_text("1 capture recording")

    button(page, "New recorder").click()
    page.get_by_label("Name", exact=True).fill("notes")
    page.get_by_label("Hosts").fill("all")
    page.get_by_role("combobox").select_option("note")
    button(page, "Create").click()
    expect(page.get_by_role("alert")).to_contain_text("already a recorder")
    button(page, "Cancel").click()

    button(row, "Edit").click()
    submit_dialog(page, "Save", {"on": "role=web", "keep": "2m"})
    expect(row).to_contain_text("2 captures recording")
    [rule] = [recorder["rule"] for recorder in run_cli("recorder list")]
    assert (rule["on"], rule["keep"], rule["params"]) == ("role=web", "2m", {"text": "first"})

    viewer = sign_in_with_new_token(browser, "dashboard --role viewer", "recorders")
    expect(find_row(viewer, "notes")).to_be_visible()
    expect(viewer.locator("#page").get_by_role("button")).to_have_count(0)
    operator = sign_in_with_new_token(browser, "ann --role operator", "recorders", viewport=PHONE)
    expected_buttons = ["New recorder", "Save snapshot", "Edit", "Remove"]
    expect(operator.locator("#page").get_by_role("button")).to_have_text(expected_buttons)
    assert_fits_width(operator)
    button(operator, "Save snapshot").click()
    submit_dialog(operator, "Save snapshot", {"on": "name=web-3"})
    expect(operator.get_by_role("heading", level=1)).to_contain_text("flight-recordersucceeded")
    job = run_cli(f"status {re.search('/jobs/([a-z0-9]+)', operator.url)[1]}")
    [capture] = job["captures"]
    assert capture["host"] == "web-3" and capture["artifacts"][0]["name"].endswith("note.txt"), capture

    button(row, "Remove").click()
    submit_dialog(page, "Remove")
    expect(page.get_by_text("No flight recorders")).to_be_visible()
    assert run_cli("recorder list") == []


run_scenario(globals())
