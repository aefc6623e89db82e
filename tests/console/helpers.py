"""Helpers for the scenarios of jobs.py and administration.py. $FLEETCAP is the CLI, with the admin's context."""

import json
import os
import subprocess
import time

from playwright.sync_api import expect
from visit import HOME, button, open_page

PHONE = {"width": 375, "height": 700}
WAIT_TIMEOUT_SECONDS = 60


def run_cli(arguments):
    """Runs the CLI, and returns its JSON output."""
    command = [os.environ["FLEETCAP"], *arguments.split(), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.1)


def sign_in(browser, token, path="", **options):
    page = open_page(browser, HOME + path, **options)
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()
    expect(page.get_by_role("button", name="Signed in as")).to_be_visible()
    expect(page.locator("#page")).not_to_have_attribute("aria-busy", "true")
    return page


def sign_in_with_new_token(browser, token_arguments, path="", **options):
    return sign_in(browser, run_cli(f"token create {token_arguments}")["token"], path, **options)


def press_with_keyboard(page, control, key="Tab"):
    """Presses `key` until `control` has the focus, and then Enter."""
    expect(control).to_be_visible()
    for _ in range(60):
        if control.evaluate("(element) => element === document.activeElement"):
            page.keyboard.press("Enter")
            return
        page.keyboard.press(key)
    raise AssertionError(f"{key} never reaches {control}")


def submit_dialog(page, button_name, values=None):
    """Fills in the open dialog's controls by their `name`, submits it, and waits until it closes."""
    dialog = page.get_by_role("dialog").filter(has=button(page, button_name))
    for name, value in (values or {}).items():
        control = dialog.locator(f'[name="{name}"]')
        if control.evaluate("(element) => element.tagName") == "SELECT":
            control.select_option(value)
        else:
            control.fill(value)
    press_with_keyboard(page, button(dialog, button_name))
    expect(dialog).to_have_count(0)


def find_row(page, text):
    return page.get_by_role("row").filter(has=page.get_by_text(text, exact=True))


def assert_fits_width(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
