"""The report in Chromium. Only `nox -s browser` runs this, and without a browser it fails."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from shardgate_matrix.common.terminal import safe
from shardgate_matrix.gate.formats.page import as_html
from tests.matrix.gate.helpers import HOSTILE, hostile_verdict, large_verdict

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]

#: The lowest contrast of any text with what lies behind it, as WCAG 2 defines it.
CONTRAST = """() => {
  const numbers = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 10.3 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const light = (colour) => numbers(colour).slice(0, 3).map(linear)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (e) => {
    const colour = getComputedStyle(e).backgroundColor;
    return numbers(colour)[3] === 0 ? behind(e.parentElement) : colour;
  };
  const has = (e) => [...e.childNodes].some((n) => n.nodeType === Node.TEXT_NODE && n.data.trim());
  const ratios = [...document.body.querySelectorAll(":not(script, noscript)")].filter(has).map((e) => {
    const style = getComputedStyle(e);
    const ratio = light(e.tagName === "text" ? style.fill : style.color) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  });
  return [Math.min(...ratios), light(behind(document.body))];
}"""
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
UNFOLD = "document.querySelectorAll('details').forEach((each) => (each.open = true))"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, f"None of {', '.join(BROWSERS)} is on PATH. On Debian: apt-get install chromium"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=QUIET) as chromium,
    ):
        yield chromium


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, verdict in {"hostile": hostile_verdict(), "large": large_verdict()}.items():
        (folder / f"{name}.html").write_text(as_html(verdict), encoding="utf-8")
    return folder


@pytest.fixture
def visit(browser, pages):
    """Opens a page with no network. Any error, dialog or further request fails the test."""
    troubles, contexts = [], []

    def open_page(name, width=1280, **options):
        contexts.append(
            browser.new_context(viewport={"width": width, "height": 800}, offline=True, **options)
        )
        page, url = contexts[-1].new_page(), (pages / f"{name}.html").as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, troubles.append)
        page.on("request", lambda request: request.url == url or troubles.append(request))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert troubles == []


@pytest.mark.parametrize("name", ["hostile", "large"])
@pytest.mark.parametrize("width", [320, 1440])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_can_be_read(visit, name, width, scheme):
    page = visit(name, width, color_scheme=scheme)
    expect(page.get_by_role("heading", name="BLOCKED")).to_be_in_viewport()
    page.evaluate(UNFOLD)
    assert page.evaluate(OVERFLOW) == 0
    contrast, background = page.evaluate(CONTRAST)
    assert contrast >= 4.5 and (background < 0.2) == (scheme == "dark")
    assert page.locator(".bars svg").first.bounding_box()["width"] > 150


def test_markup_and_escapes_are_shown_and_not_obeyed(visit):
    page = visit("hostile")
    assert page.locator("#tests th").text_content() == safe(HOSTILE)
    assert page.locator("#tests small").text_content().startswith(safe(HOSTILE))
    assert page.locator("img").count() == 0 and "</script><img" in page.title()
    assert page.locator("#fault-1 .name").first.text_content().startswith("</script><img src=x")


def test_any_of_20000_tests_can_be_found(visit):
    page = visit("large")
    count, names = page.locator("#count"), page.locator("#tests th")
    expect(count).to_have_text("1 to 100 of 20000")
    assert page.locator("*").count() < 10_000
    page.get_by_role("button", name="Next").click()
    expect(count).to_have_text("101 to 200 of 20000")
    for which, total in {"Run nowhere": 2000, "Only predicted to run": 2000, "Seen to run": 16000}.items():
        page.get_by_label("Which tests").select_option(label=which)
        expect(count).to_have_text(f"1 to 100 of {total}")
    page.get_by_role("searchbox").press_sequentially("CASE[19999]")
    expect(names).to_have_text(["tests/test_199.py::test_case[19999]"])
    expect(page.locator("#tests .badge")).to_have_text(["runs", "runs", "runs, predicted"])
    colours = page.locator("#tests .badge").evaluate_all("all => all.map((e) => getComputedStyle(e).color)")
    assert colours[0] == colours[1] != colours[2]
    page.get_by_role("searchbox").fill("needs 8 gpus")
    expect(count).to_have_text("No test")


@pytest.mark.parametrize("width", [320, 1440])
def test_any_of_200_cells_leads_to_its_fault_or_its_gap(visit, width):
    page = visit("large", width, permissions=["clipboard-read", "clipboard-write"])
    assert [page.locator(f".mark.{each}").count() for each in ("pass", "fault", "unchecked")] == [157, 40, 3]
    page.locator(".mark.unchecked a").last.click()
    expect(page.locator(":target")).to_be_in_viewport()
    expect(page.locator(":target")).to_contain_text(
        re.compile(r"4\.19\.0-accelerate1\.9\.0.*no evidence", re.DOTALL)
    )
    page.get_by_role("link", name="fault 40", exact=True).click()
    fault = page.locator("#fault-40")
    expect(fault.locator(".errors")).to_be_in_viewport()
    dot, limit = (fault.locator(f".over {each}").bounding_box()["x"] for each in ("circle", ".limit"))
    assert fault.locator(".within circle").bounding_box()["x"] < limit < dot
    expect(fault.locator(".weights b")).to_have_text([re.compile(f"^.{ratio}$") for ratio in (4, 4, 1, 0)])
    fault.get_by_role("button", name="Copy").click()
    expect(fault.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "shardgate check --via trainer"


def test_the_verdict_and_the_faults_need_no_script(visit):
    page = visit("large", java_script_enabled=False)
    expect(page.locator("#fault-1 .errors")).to_be_visible()
    expect(page.locator("#blockers")).to_contain_text("2000 tests: skipped everywhere")
