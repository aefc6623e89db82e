"""Runs each `check_` function of a module in Chromium and in Firefox.

Usage: tests/viewer generated|captured|etl FLEETCAP, in the directory of the reports.
"""

import importlib
import sys
from pathlib import Path

from lib.browsers import start_chromium, start_firefox
from page import Page

module = importlib.import_module(sys.argv[1])
if hasattr(module, "prepare"):
    module.prepare(Path.cwd(), sys.argv[2])
for start_browser in [start_chromium, start_firefox]:
    with start_browser() as browser:
        browser.set_window_size(1700, 1100)
        page = Page(browser)
        for name, check in vars(module).items():
            if name.startswith("check_"):
                print(browser.name, name, flush=True)
                check(page, Path("report.html").resolve().as_uri())
        page.assert_no_errors()
