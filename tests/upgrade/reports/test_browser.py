"""The HTML report in a real browser: on a screen, on a phone and on paper, also with 10,000 objects."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support.command import in_process
from tests.support.node_programs import chromium
from tests.support.upgrades import succeeded

GOLDEN = Path(__file__).parents[1] / "formats" / "golden" / "record-1"
# This is a sheet of A4 within its margins, in CSS pixels.
PAPER = {"width": 688, "height": 1016}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    program = chromium()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


def opened(browser, file, *arguments):
    file.write_text(succeeded(in_process("report", *arguments, "-o", "html")).stdout)
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert requests == [file.as_uri()]
    return page


def fits_its_width(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def printed(page):
    """Returns the height of the first page's content, and the number of sheets."""
    page.emulate_media(media="print")
    page.set_viewport_size(PAPER)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page.locator("header").bounding_box()["height"], len(re.findall(rb"/Type /Page\b", page.pdf(format="A4")))


def test_a_plan_of_ten_thousand_objects_keeps_its_first_page_and_names_them_all(browser, tmp_path):
    plan = json.loads((GOLDEN / "plan.json").read_text())
    (crd,) = next(share["objects"] for share in plan["shares"] if share["objects"])
    plan["name"] = '<img src="x" onerror="document.title=1">' + "w" * 120
    plan["signers"] = [f"team-{team}" for team in range(40)]
    plan["shares"] = [
        {"owner": owner, "objects": {crd: [f"{owner}-{n % 5}/database-{n}" for n in range(250)]}}
        for owner in plan["signers"]
    ]
    plan["findings"] = [
        {"id": str(n), "rule": "left-behind", "severity": "warning", "message": f"Cause {n % 30}. " * 40}
        | {"object": {"kind": "Widget", "namespace": "shop", "name": f"database-{n}"}}
        for n in range(10_000)
    ]
    for seconds, step in zip([2, 1, 40, 20, 9, 1], plan["hops"][0]["steps"], strict=True):
        step["seconds"] = seconds
    for cell, result in zip(
        plan["hops"][0]["matrix"], ["reconciled", "failed", "unverified", "reconciled"], strict=True
    ):
        cell["result"] = result
    (tmp_path / "plan.json").write_text(json.dumps(plan))

    page = opened(browser, tmp_path / "report.html", tmp_path / "plan.json")

    assert (page.locator("img").count(), plan["name"] in page.title()) == (0, True)
    assert fits_its_width(page, 390) and fits_its_width(page, 1280)
    bars = [bar.bounding_box() for bar in page.locator(".timeline .bar").all()]
    assert [bar["x"] for bar in bars] == sorted(bar["x"] for bar in bars)
    assert bars[2]["width"] == pytest.approx(2 * bars[3]["width"], rel=0.05)
    colours = page.locator(".grid td + td").evaluate_all("cells => cells.map(one => getComputedStyle(one).background)")
    assert (len(colours), len(set(colours))) == (4, 3)
    assert page.locator("#appendix").inner_text().count("database-") == 10_000
    height, sheets = printed(page)
    assert height <= PAPER["height"] and sheets <= 50


def test_a_record_shows_its_ending_in_colour_and_leaves_digests_to_the_appendix(browser, tmp_path):
    record = Path(shutil.copytree(GOLDEN, tmp_path / "record"))
    page = opened(browser, tmp_path / "report.html", record)

    def colour(selector, name="color"):
        return page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")

    assert page.locator("dt").all_inner_texts()[:3] == ["How did it end?", "Did it go as predicted?", "What changes?"]
    assert colour(".verdict.doubt", "borderLeftColor") not in (colour("body"), colour("td.valid"))
    assert "sha256:" not in page.locator("header").inner_text() + page.locator("main").inner_text()
    anchors = [link.get_attribute("href") for link in page.locator("nav a").all()]
    assert [page.locator(anchor).count() for anchor in anchors] == [1] * len(anchors)
    assert printed(page)[0] <= PAPER["height"]
