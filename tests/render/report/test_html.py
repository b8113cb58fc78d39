"""The page, in a real browser."""

import os
import shutil

import pytest

from tests.record.runs import DISK_FULL, failed_run, write_journal
from tests.support.processes import torchward
from torchward.findings import Evidence, Finding, Fix

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1200,900"
)
MARKUP = "\"'></pre></title></style></svg><script>document.title='ran'</script><img src=x.png>{{ 7*7 }}"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*FLAGS.split(), *as_root, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(entries):
        done = torchward("report", write_journal(tmp_path, entries), "-o", tmp_path / "run.html")
        assert done.returncode == 0, done.stderr
        browser.get((tmp_path / "run.html").as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    return show


def test_the_finding_comes_first_then_the_plots_then_the_evidence(show):
    find = show(failed_run())
    assert find("h1")[0].text == DISK_FULL.summary
    tops = [find(selector)[0].rect["y"] for selector in (".finding", "#resources", "#timeline", "#log")]
    assert tops == sorted(tops)
    assert [mark.text for mark in find("#log mark")] == [DISK_FULL.evidence[0].text]


def test_the_resource_that_ran_out_is_drawn_to_scale_against_its_limit_with_its_marks(show):
    find = show(failed_run())
    assert find("figure.wide")[0].get_attribute("data-resource") == "disk:/data"
    plot, area, limit = (find(f"figure.wide {selector}")[0].rect for selector in (".plot", ".area", ".limit"))
    assert plot["width"] > 800 and plot["height"] > 150
    assert area["height"] / (plot["y"] + plot["height"] - limit["y"]) == pytest.approx(0.9, abs=0.02)

    def seconds_of(kind):
        centres = (mark.rect["x"] + mark.rect["width"] / 2 for mark in find(f"figure.wide .mark.{kind}"))
        return [round((x - plot["x"]) / plot["width"] * 120) for x in centres]

    assert (seconds_of("checkpoint"), seconds_of("restart"), seconds_of("failure")) == (
        [30, 60, 90],
        [43],
        [41, 120],
    )
    assert all(line.rect["width"] > 200 for line in find("figure .line"))


def test_a_jobs_markup_stays_text_and_the_page_loads_nothing(show, browser):
    finding = Finding(
        MARKUP, "certain", "error", MARKUP, (Evidence(MARKUP, MARKUP),), (Fix(MARKUP, MARKUP),), (MARKUP,)
    )
    find = show(failed_run(MARKUP, finding))
    assert find("script, img, link, iframe, [src], [href]") == []
    assert browser.title.startswith(MARKUP)
    for selector in ("h1", ".cause", ".proof", ".paste", "#timeline", ".stacks", "#log", "#resources"):
        assert MARKUP in find(selector)[0].get_attribute("textContent")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_page_follows_the_readers_colour_scheme(show, browser):
    body = show(failed_run())("body")[0]

    def brightness(scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        colours = (body.value_of_css_property(name) for name in ("background-color", "color"))
        return [int(colour.split(",")[1]) for colour in colours]

    (dark_page, light_ink), (light_page, dark_ink) = brightness("dark"), brightness("light")
    assert max(dark_page, dark_ink) < 60 and min(light_page, light_ink) > 200


def test_the_page_fits_a_phone_even_with_an_unbroken_name(show, browser):
    metrics = {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    show(failed_run("x" * 500))
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 380
