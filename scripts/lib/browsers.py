"""Starts headless Chromium or Firefox under WebDriver, with name resolution disabled."""

import os
import shutil
from pathlib import Path

from selenium.webdriver.chrome.options import Options as ChromeOptions
from selenium.webdriver.chrome.service import Service as ChromeService
from selenium.webdriver.chrome.webdriver import WebDriver as Chrome
from selenium.webdriver.firefox.options import Options as FirefoxOptions
from selenium.webdriver.firefox.service import Service as FirefoxService
from selenium.webdriver.firefox.webdriver import WebDriver as Firefox

# Selenium would otherwise download drivers and send usage statistics.
os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")


def find_program(name: str) -> str:
    # A test has a home directory of its own, and passes the directory of the tools.
    tools = Path(os.environ.get("FLEETCAP_TEST_TOOLS", Path.home() / ".cache/fleetcap-tests"))
    path = shutil.which(name, path=f"{tools / name / 'bin'}:{os.environ['PATH']}")
    if path is None:
        raise FileNotFoundError(f"cannot find {name}; run scripts/install-test-tools")
    return path


def start_chromium() -> Chrome:
    options = ChromeOptions()
    options.binary_location = find_program("chromium")
    for argument in ["--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]:
        options.add_argument(argument)
    return Chrome(options=options, service=ChromeService(find_program("chromedriver")))


def start_firefox() -> Firefox:
    options = FirefoxOptions()
    options.binary_location = os.path.realpath(find_program("firefox-esr"))
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    return Firefox(options=options, service=FirefoxService(find_program("geckodriver")))
