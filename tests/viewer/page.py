"""Drives the viewer through WebDriver, with real pointer and keyboard input."""

import time
from urllib.parse import parse_qs

from selenium.webdriver.common.action_chains import ActionChains

TIMEOUT_SECONDS = 60
FRAME_HEIGHT = 21
TIMELINE_LABEL_WIDTH = 140
RECORD_ERRORS = """
document.documentElement.dataset.errors = "";
const record = (text) => { document.documentElement.dataset.errors += text; };
addEventListener("error", (event) => record(event.message));
addEventListener("securitypolicyviolation", (event) => record(event.violatedDirective));
"""
READ_TABLE = """
const rows = document.querySelectorAll(`table[aria-label="${arguments[0]}"] tbody tr`);
return [...rows].map((row) => [...row.cells].map((cell) => cell.textContent));
"""


def expect(get_actual, expected):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (actual := get_actual()) != expected:
        assert time.monotonic() < deadline, f"expected {expected!r}, got {actual!r}"
        time.sleep(0.02)


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.run_script = browser.execute_script

    def open(self, url):
        self.assert_no_errors()
        self.browser.get("about:blank")
        self.browser.get(url)
        self.wait_until_ready()

    def wait_until_ready(self):
        expect(lambda: self.run_script("return document.querySelector('main')?.ariaBusy"), "false")
        assert self.list_texts("nav button"), self.get_text("main")
        self.run_script(RECORD_ERRORS)
        self.wait_for_layout()

    def wait_for_layout(self):
        """A canvas gets its size in the frame after a change."""
        self.run_script("return new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def assert_no_errors(self):
        errors = self.run_script("return document.documentElement.dataset.errors")
        assert not errors, errors

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def list_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.run_script(script, selector)

    def get_text(self, selector):
        [text] = self.list_texts(selector)
        return text

    def get_status(self, label="Selection"):
        return self.get_text(f"[role=status][aria-label='{label}']")

    def get_state(self):
        return parse_qs(self.run_script("return location.hash.slice(1)"))

    def read_table(self, title):
        return self.run_script(READ_TABLE, title)

    def read_shares(self):
        """Returns each function's self and total share, in the table's order."""
        return {row[-1]: tuple(row[:2]) for row in self.read_table("Functions")}

    def click(self, selector, text=None):
        index = 0 if text is None else self.list_texts(selector).index(text)
        element = self.browser.find_elements("css selector", selector)[index]
        self.run_script("arguments[0].scrollIntoView({ block: 'center' })", element)
        element.click()
        self.wait_for_layout()

    def open_view(self, label):
        self.click("nav button", label)
        assert self.get_text("nav [aria-current]") == label

    def select_option(self, menu, label):
        self.click(f"select[aria-label='{menu}'] option", label)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        self.wait_for_layout()

    def perform_pointer(self, selector, points, click=True, modifier=None):
        """Presses at the first of `points` and releases at the last. They are relative to the element."""
        box = self.run_script("return arguments[0].getBoundingClientRect().toJSON()", self.find_element(selector))
        actions = ActionChains(self.browser, duration=0)
        if modifier:
            actions.key_down(modifier)
        for index, (x, y) in enumerate(points):
            actions.w3c_actions.pointer_action.move_to_location(int(box["x"] + x), int(box["y"] + y))
            actions.w3c_actions.key_action.pause()
            if click and index == 0:
                actions.click_and_hold()
        if click:
            actions.release()
        if modifier:
            actions.key_up(modifier)
        actions.perform()
        self.wait_for_layout()

    def get_frame_point(self, level, x_share):
        return self.find_element(".flame-graph canvas").rect["width"] * x_share, (level + 0.5) * FRAME_HEIGHT

    def click_frame(self, level, x_share):
        self.perform_pointer(".flame-graph canvas", [self.get_frame_point(level, x_share)])

    def read_tooltip(self, selector, point):
        self.perform_pointer(selector, [point], click=False)
        return self.list_texts(".tooltip:not([hidden]) > *")

    def describe_frame(self, level, x_share):
        return self.read_tooltip(".flame-graph canvas", self.get_frame_point(level, x_share))

    def list_frames(self, x_share):
        """Returns the names of the frames in one column of the flame graph, below its root."""
        names = []
        while description := self.describe_frame(len(names) + 1, x_share):
            names.append(description[0])
        return names

    def get_timeline_x(self, share):
        plot_width = self.find_element(".timeline canvas").rect["width"] - TIMELINE_LABEL_WIDTH
        return TIMELINE_LABEL_WIDTH + plot_width * share

    def drag_range(self, start_share, end_share, modifier=None):
        points = [(self.get_timeline_x(share), 30) for share in (start_share, end_share)]
        self.perform_pointer(".timeline canvas", points, modifier=modifier)

    def read_frame_color(self, level, x_share):
        x, y = self.get_frame_point(level, x_share)
        script = "return [...arguments[0].getContext('2d').getImageData(arguments[1], arguments[2], 1, 1).data]"
        # The top of a frame has no text.
        return self.run_script(script, self.find_element(".flame-graph canvas"), x, y - 7)[:3]
