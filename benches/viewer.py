"""Measures the viewer in Chromium on a generated fleet, and exits 1 if it misses a target."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lib.browsers import start_chromium
from lib.pprof import ProfileWriter, Sample
from selenium.webdriver.chrome.webdriver import WebDriver as Chrome
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.remote.webelement import WebElement

FUNCTION_COUNT = 20_000
SAMPLES_PER_HOST = 6000
SECONDS = 60
THREADS_PER_HOST = 16
REPETITION_COUNT = 5
MAX_PAGE_BYTES = 10_000_000
MAX_FIRST_PAINT_MS = 1000
MAX_INTERACTION_MS = 100

# A message that is posted in an animation frame arrives after that frame has been painted.
INSTRUMENTATION = """
const measureUntilPaint = (startMs) => new Promise((resolve) => requestAnimationFrame(() => {
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = () => resolve(performance.now() - startMs);
  port2.postMessage(0);
}));
window.latencies = [];
for (const type of ["click", "pointerup", "keydown", "input", "change"]) {
  addEventListener(type, (event) => latencies.push(measureUntilPaint(event.timeStamp)), true);
}
window.readyTime = new Promise((resolve) => {
  new MutationObserver(() => resolve(measureUntilPaint(0)))
    .observe(document, { subtree: true, attributeFilter: ["aria-busy"] });
});
"""


def generate_stacks(generator: random.Random, count: int) -> list[tuple[str, ...]]:
    """Simulates a web service: 30 framework frames, then branches of application and library frames."""
    namespaces = ["Shop.Orders", "Shop.Catalog", "System.Collections", "Newtonsoft.Json"]
    names = [
        f"{namespaces[index // 10 % 4]}.Class{index // 10}.Method{generator.getrandbits(32):08x}"
        for index in range(FUNCTION_COUNT)
    ]
    stacks = [tuple(f"Microsoft.AspNetCore.Middleware{index}.Invoke" for index in range(30))]
    distinct_stacks = set(stacks)
    while len(stacks) < count:
        stack = generator.choice(stacks) + tuple(generator.choices(names, k=generator.randint(1, 5)))
        if len(stack) <= 100 and stack not in distinct_stacks:
            distinct_stacks.add(stack)
            stacks.append(stack)
    return stacks


def write_fleet(directory: Path, host_count: int, stack_count: int) -> None:
    """Every stack occurs at least once. Other samples follow a power law, and one host is an outlier."""
    generator, writer = random.Random(0), ProfileWriter()
    stacks = [writer.encode_stack(stack) for stack in generate_stacks(generator, stack_count)]
    for host in range(host_count):
        host_stacks = stacks[host::host_count] + [stacks[500]] * (SAMPLES_PER_HOST // 4 if host == 7 else 0)
        missing_count = SAMPLES_PER_HOST - len(host_stacks)
        host_stacks += [stacks[int(stack_count * generator.random() ** 4)] for _ in range(missing_count)]
        threads = [(f"worker {index}", 1001 + index) for index in range(THREADS_PER_HOST)]
        samples = (
            Sample(stack, 1, generator.randrange(SECONDS), ("shop", 1000), generator.choice(threads))
            for stack in host_stacks
        )
        (directory / f"web-{host}.pprof").write_bytes(writer.encode_profile(samples, SECONDS))


class Benchmark:
    def __init__(self, browser: Chrome) -> None:
        self.browser = browser
        self.times: dict[str, list[float]] = defaultdict(list)

    def find_element(self, selector: str) -> WebElement:
        return self.browser.find_element("css selector", selector)

    def load_page(self, page: Path) -> None:
        self.browser.get("about:blank")
        self.browser.get(page.as_uri())
        self.times["flame graph ready"].append(self.browser.execute_script("return readyTime"))
        first_paint = "return performance.getEntriesByName('first-contentful-paint')[0].startTime"
        self.times["first paint"].append(self.browser.execute_script(first_paint))

    def measure_action(self, name: str, action: Callable[[], object]) -> None:
        """Records the slowest of the action's input events. The action must change the view state."""
        url = self.browser.current_url
        self.browser.execute_script("return Promise.all(latencies.splice(0))")
        action()
        self.times[name].append(max(self.browser.execute_script("return Promise.all(latencies.splice(0))")))
        assert self.browser.current_url != url, f"{name} did not change the state {url}"

    def move_pointer(self, actions: ActionChains, selector: str, x_share: float, y: int) -> ActionChains:
        element = self.find_element(selector)
        box = element.rect
        x_offset, y_offset = box["width"] * (x_share - 0.5), y - box["height"] / 2
        return actions.move_to_element_with_offset(element, int(x_offset), int(y_offset))

    def press_key(self, key: str) -> None:
        ActionChains(self.browser).send_keys(key).perform()

    def drag_range(self, start_share: float, end_share: float) -> None:
        actions = ActionChains(self.browser, duration=0)
        self.move_pointer(actions, ".timeline canvas", start_share, 30).click_and_hold()
        self.move_pointer(actions, ".timeline canvas", end_share, 30).release().perform()

    def click_canvas(self, selector: str, x_share: float, y: int) -> None:
        self.move_pointer(ActionChains(self.browser, duration=0), selector, x_share, y).click().perform()

    def measure_interactions(self, label: str) -> None:
        """Starts and ends without a zoom, a search or a filter."""

        def measure(name: str, action: Callable[[], object]) -> None:
            self.measure_action(f"{name}, {label}", action)

        def select_option(menu: str, index: int) -> None:
            self.find_element(f"[aria-label='{menu}'] option:nth-child({index + 1})").click()

        measure("zoom", lambda: self.click_canvas(".flame-graph canvas", 0.002, 30))
        measure("zoom", lambda: self.press_key(Keys.ESCAPE))
        self.press_key("/")
        for character in "ss1.*d[a-c]":
            measure("search", partial(self.press_key, character))
        measure("next match", lambda: self.press_key(Keys.ENTER))
        measure("search", lambda: self.find_element(".search input").send_keys(Keys.CONTROL, "a", Keys.NULL, "\b"))
        self.press_key(Keys.ESCAPE * 2)
        measure("range", lambda: self.drag_range(0.2, 0.9))
        measure("range", lambda: self.click_canvas(".timeline canvas", 0.5, 30))
        measure("filter", lambda: self.click_canvas(".timeline canvas", 0.02, 64))
        measure("comparison", lambda: select_option("Compare with", 1))
        measure("filter", lambda: self.click_canvas(".timeline canvas", 0.02, 30))
        measure("filter", lambda: select_option("Thread", 1))
        measure("filter", lambda: self.find_element(".filters .link").click())

    def measure_page(self, page: Path) -> None:
        self.load_page(page)
        self.measure_interactions("application code")
        self.measure_action("mode", lambda: self.press_key("a"))
        self.measure_interactions("all code")
        self.measure_action("mode", lambda: self.press_key("i"))
        self.measure_interactions("inverted")
        self.measure_action("host matrix", lambda: self.press_key("2"))


def get_target_ms(name: str) -> float | None:
    if name == "first paint":
        return MAX_FIRST_PAINT_MS
    return MAX_INTERACTION_MS if name.split(",")[0] in ["zoom", "search", "filter", "range"] else None


def measure_viewer(page: Path) -> bool:
    """Prints the measurements, and returns whether the slowest of each meets its target."""
    with start_chromium() as browser:
        browser.set_window_size(1600, 1000)
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": INSTRUMENTATION})
        benchmark = Benchmark(browser)
        for _ in range(REPETITION_COUNT):
            benchmark.measure_page(page)
        benchmark.load_page(page)
        print(f"Chromium {browser.capabilities['browserVersion']}, page of {page.stat().st_size / 1e6:.2f} MB")
        print(benchmark.find_element(".status-line").text)
    meets_targets = page.stat().st_size < MAX_PAGE_BYTES
    print(f"\n{'ms':32}{'median':>8}{'slowest':>8}{'target':>8}")
    for name, times in sorted(benchmark.times.items()):
        target_ms = get_target_ms(name)
        meets_targets &= target_ms is None or max(times) <= target_ms
        print(f"{name:32}{statistics.median(times):8.0f}{max(times):8.0f}{target_ms or '':>8}")
    return meets_targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=300)
    parser.add_argument("--stacks", type=int, default=200_000)
    parser.add_argument("--page", type=Path, help="measure this page if it exists, or else keep the generated one here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        page = (arguments.page or Path(directory, "report.html")).resolve()
        if not page.exists():
            write_fleet(Path(directory), arguments.hosts, arguments.stacks)
            command = [f"{os.environ['FLEETCAP_BINARIES']}/fleetcap", "report", directory, "--html", str(page)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return 0 if measure_viewer(page) else 1


if __name__ == "__main__":
    sys.exit(main())
