"""Checks the viewer's figures and controls on generated profiles, whose exact results are known."""

import subprocess

from lib.pprof import ProfileWriter, Sample
from page import expect
from selenium.webdriver.common.keys import Keys

MARKUP = '</script><!--"><img src=x>'
OUTLIER = "web-4<b>"
SHOW, APPLY, FORMAT, RUN = "Shop.Cart.Show", "Shop.Prices.Apply", "Shop.Cart.Format", "Shop.Jobs.Run"
DISPATCH, SELECT = "System.Threading.Pool.Dispatch", "System.Linq.Enumerable.Select"
IS_MATCH, SCAN = "System.Text.Regex.IsMatch", "System.Text.Regex.Scan"
SHOP, AGENT = ("shop", 10), ("agent", 20)
# The samples of each of 10 seconds on each of 4 hosts. The outlier has 100 more in each of the last 5.
STEADY_SAMPLES = [
    ([DISPATCH, SHOW, APPLY, IS_MATCH, SCAN], 20, SHOP, ("request", 11)),
    ([DISPATCH, SHOW, SELECT, FORMAT], 12, SHOP, ("request", 11)),
    ([DISPATCH, RUN, APPLY, APPLY], 10, SHOP, ("job", 12)),
    (["System.GC.Collect"], 8, AGENT, ("collector", 21)),
]


def prepare(directory, fleetcap):
    writer = ProfileWriter()
    (directory / "fleet").mkdir()
    for host in ["web-1", "web-2", "web-3", OUTLIER]:
        samples = [
            Sample(writer.encode_stack(stack), count, second, process, thread)
            for stack, count, process, thread in STEADY_SAMPLES
            for second in range(10)
        ]
        if host == OUTLIER:
            stack = writer.encode_stack([DISPATCH, SHOW, MARKUP])
            samples += [Sample(stack, 100, second, SHOP, ("request", 11)) for second in range(5, 10)]
        (directory / "fleet" / f"{host}.pprof").write_bytes(writer.encode_profile(samples, 10))
    for name, last_counts in [("sparse", (450, 50)), ("noisy", (9, 51))]:
        (directory / name).mkdir()
        for number, (parse_count, render_count) in enumerate([(3, 57), (4, 56), last_counts], 1):
            stacks = f"Shop.Run;Shop.Parse {parse_count}\nShop.Run;Shop.Render {render_count}\n"
            (directory / name / f"web-{number}.folded").write_text(stacks)
    for arguments in [
        "fleet --html report.html",
        "fleet --baseline fleet/web-1.pprof --html compared.html",
        "sparse --html sparse.html",
        "noisy --html noisy.html",
    ]:
        subprocess.run([fleetcap, "report", *arguments.split()], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    (directory / "parent.html").write_text(
        """<iframe sandbox="allow-scripts" src="report.html#view=hosts" width="375" height="700"></iframe>
        <script>onmessage = ({ data }) => { document.title = `${data.type} ${data.state}`; }</script>"""
    )


def check_application_code_is_folded(page, url):
    page.open(url)
    assert page.get_status() == "2,500 samples"
    assert page.list_frames(0.1) == [SHOW, APPLY, IS_MATCH]
    assert page.list_frames(0.95) == ["[outside application code]"]
    assert page.read_shares() == {
        APPLY: ("48.0%", "48.0%"),
        MARKUP: ("20.0%", "20.0%"),
        FORMAT: ("19.2%", "19.2%"),
        SHOW: ("0.0%", "71.2%"),
        RUN: ("0.0%", "16.0%"),
    }
    markup_texts = page.list_texts("img, main b b, .finding b, .finding p strong")
    assert markup_texts == ["Next step:"] * len(page.list_texts(".next-step"))
    red, _, blue = page.read_frame_color(1, 0.1)
    assert red > blue + 60, "application code is orange"
    red, _, blue = page.read_frame_color(3, 0.1)
    assert red < blue, "runtime code is not"

    page.click_frame(3, 0.1)
    assert page.get_status() == "Regex.IsMatch: 800 samples, 32.0% of the selection"
    assert page.list_frames(0.9) == [SHOW, APPLY, IS_MATCH, SCAN]
    page.click("label", "Application code")
    assert page.list_frames(0.9) == [DISPATCH, SHOW, APPLY, IS_MATCH, SCAN]
    assert (page.read_shares()[SCAN], page.read_shares()[APPLY]) == (("32.0%", "32.0%"), ("16.0%", "48.0%"))


def check_graph_modes_follow_the_function_table(page, url):
    page.open(url)
    page.click("button", "Inverted")
    assert (page.list_frames(0.1), page.list_frames(0.4)) == ([APPLY, SHOW], [APPLY, APPLY, RUN])
    page.click(".functions td button", APPLY)
    page.click("button", "Callers")
    assert page.get_status() == "Callers of Prices.Apply: 1,200 samples, 48.0% of the selection"
    assert page.describe_frame(1, 0.9)[:2] == [RUN, "16.0% of CPU time: 400 samples"]
    page.click("button", "Callees")
    page.click(".functions td button", SHOW)
    assert (page.list_frames(0.1), page.list_frames(0.9)) == ([APPLY, IS_MATCH], [FORMAT])
    page.click(".functions th button", "Total")
    assert list(page.read_shares()) == [SHOW, APPLY, MARKUP, FORMAT, RUN]
    page.click(".functions th button", "Total")
    assert list(page.read_shares()) == [RUN, FORMAT, MARKUP, APPLY, SHOW]


def check_filters(page, url):
    page.open(url)
    page.drag_range(0.32, 0.68)
    assert (page.get_status(), page.get_state()) == ("1,000 samples, 40.0% of the report", {"range": ["3-7"]})
    page.click(".picker summary")
    page.click(".picker label", OUTLIER)
    assert page.get_status() == "400 samples, 16.0% of the report"
    page.press(Keys.ESCAPE)
    page.select_option("Process", "shop")
    assert page.get_status() == "368 samples, 14.7% of the report"
    page.select_option("Thread", "job")
    assert (page.get_status(), list(page.read_shares())) == ("40 samples, 1.6% of the report", [APPLY, RUN])
    page.browser.back()
    expect(page.get_status, "368 samples, 14.7% of the report")
    page.click("button", "Clear filters")
    page.perform_pointer(".timeline canvas", [(20, 65)])
    assert (page.get_status(), page.get_state()) == ("500 samples, 20.0% of the report", {"host": ["web-1"]})
    # The 16% outside application code is drawn 15% wide.
    assert (page.describe_frame(1, 0.845)[0], page.describe_frame(1, 0.86)[1]) == (RUN, "16.0% of CPU time: 80 samples")


def check_hosts_are_compared(page, url):
    page.open(url)
    page.click(".functions td button", MARKUP)
    assert page.read_table("Share on each host")[:2] == [[OUTLIER, "50.0%", "500"], ["web-1", "0.0%", "0"]]
    page.open_view("Hosts")
    assert page.get_status("Largest difference").startswith(f"Largest difference: {OUTLIER} has 50.0% in ")
    tooltip = page.read_tooltip(".matrix > .pane canvas", (320, 36))
    assert tooltip == [MARKUP, f"{OUTLIER}: 50.0% of 1,000 samples", "Median host: 0.0%"]
    page.perform_pointer(".matrix > .pane canvas", [(320, 36)])
    assert page.read_table("Functions")[0] == ["50.0%", "+50.0 pt", "50.0%", "+50.0 pt", MARKUP]
    assert page.describe_frame(2, 0.6)[:3] == [APPLY, "20.0% of CPU time: 200 samples", "40.0% in the other hosts"]
    (grown_red, _, grown_blue), (shrunk_red, _, shrunk_blue) = (page.read_frame_color(2, x) for x in (0.3, 0.6))
    assert grown_red > grown_blue + 30 and shrunk_blue > shrunk_red + 30


def check_matrix_compares_hosts_with_few_samples_and_ignores_noise(page, url):
    for name, expected in [("sparse", "Largest difference: web-3 has 90.0%"), ("noisy", "No host exceeds")]:
        page.open(url.replace("report.html", f"{name}.html#view=hosts"))
        assert page.get_status("Largest difference").startswith(expected)


def check_ranges_and_jobs_are_compared(page, url):
    page.open(url)
    page.drag_range(0.52, 0.98)
    page.select_option("Compare with", "Against the time before")
    assert page.read_table("Functions")[0] == ["33.3%", "+33.3 pt", "33.3%", "+33.3 pt", MARKUP]
    page.drag_range(0.42, 0.58, Keys.SHIFT)
    assert page.get_state() == {"range": ["5-10"], "against": ["range:4-6"]}
    assert page.read_table("Functions")[0][:2] == ["33.3%", "+13.3 pt"]
    page.open(url.replace("report.html", "compared.html"))
    assert page.read_table("Functions")[-1] == ["48.0%", "−12.0 pt", "48.0%", "−12.0 pt", APPLY]


def check_search(page, url):
    page.open(url)
    page.press("/", "pr.ces\\.", Keys.ENTER)
    assert (page.get_status("Matches"), list(page.read_shares())) == ("1 of 2 · 48.0% matched", [APPLY])
    assert page.get_status() == "Prices.Apply: 800 samples, 32.0% of the selection"
    page.click("[aria-label='Next match']")
    assert (page.get_status("Matches"), page.list_frames(0.9)) == ("2 of 2 · 48.0% matched", [RUN, APPLY, APPLY])
    page.click("[aria-label='Previous match']")
    assert page.get_status("Matches") == "1 of 2 · 48.0% matched"
    page.open(url + "#search=(")
    assert page.get_status("Matches") == "No match"
    page.open(url + "#search=linq")
    page.click("button", "19.2% is folded")
    assert list(page.read_shares()) == [SELECT]


def check_keyboard_and_url_state(page, url):
    page.open(url)
    page.press("j")
    assert page.get_state()["host"] == [OUTLIER] and page.get_state()["function"] == [MARKUP]
    assert page.get_status().endswith("500 samples, 54.3% of the selection"), page.get_status()
    page.press(Keys.ESCAPE)
    page.find_element(".flame-graph canvas").send_keys(Keys.DOWN, Keys.DOWN, Keys.RIGHT, Keys.ENTER)
    assert page.get_status() == "Prices.Apply: 200 samples, 21.7% of the selection"
    page.press("a", "r", "m")
    assert not page.find_element(".functions").is_displayed()
    get_background = "return getComputedStyle(document.body).backgroundColor"
    background = page.run_script(get_background)
    page.click("[aria-label='Switch theme']")
    assert page.run_script(get_background) != background

    def describe_view():
        texts = page.list_texts("main :is([role=status], td, .active)")
        return texts, page.list_frames(0.1), page.run_script(get_background)

    expected = describe_view()
    assert expected[1] == [SHOW, DISPATCH]
    page.open(page.browser.current_url)
    assert describe_view() == expected
    page.open(url + "#view=x&metric=x&range=9-1&zoom=z.z&function=x&match=x&against=host:x&sort=functions.x.x")
    assert page.get_status() == "No CPU time matches the filters."


def check_frame_of_phone_width(page, url):
    page.assert_no_errors()
    page.browser.get(url.replace("report.html", "parent.html"))
    page.browser.switch_to.frame(0)
    page.wait_until_ready()
    assert page.get_text("nav [aria-current]") == "Hosts"
    for label in page.list_texts("nav button"):
        page.open_view(label)
        assert page.run_script("return document.documentElement.scrollWidth <= innerWidth && innerWidth") == 375, label
    page.assert_no_errors()
    page.browser.switch_to.default_content()
    expect(lambda: page.browser.title, "fleetcap-view view=details")
