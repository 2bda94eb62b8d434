import io
import shutil

import PIL.Image
import pytest

from rlhf.report import report
from support.reports import HOSTILE, hostile_run, sample, write_run

pytestmark = pytest.mark.monitoring


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "Install Chromium."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a report with all of it unfolded. It must ask for nothing, and give the browser nothing to complain of."""
    with browser.new_context() as context:

        def visit(path, width=1280):
            page, events = context.new_page(), []
            page.set_viewport_size({"width": width, "height": 800})
            page.on("request", lambda request: events.append(request.url))
            for kind in ("console", "pageerror", "dialog"):
                page.on(kind, events.append)
            page.goto(path.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            page.wait_for_load_state("networkidle")
            assert events == [page.url]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield visit


def test_a_sweep_and_its_runs_are_drawn_on_a_desktop_and_a_phone(runner, visit):
    assert runner.main(["-m", *runner.arguments("seed=0,1", f"data.eval={runner.data}")]) == 0
    for path, runs in ((runner.path / "run/seed=0/report.html", 1), (report([runner.path / "run"]), 2)):
        for width in (1280, 375):
            page = visit(path, width)
            lines = page.get_by_role("img", name="reward by step", exact=True).locator("path.line").all()
            assert len(lines) == 2 * runs
            assert all(line.bounding_box()["width"] > 100 for line in lines)
            assert page.locator(".bar").count() == runs
            assert page.get_by_role("heading", name="Best").first.is_visible()


def test_hostile_text_stays_text(tmp_path, visit):
    page = visit(report([folder := hostile_run(tmp_path)]))
    assert page.title() == page.locator("h1").inner_text() == folder.name
    assert page.locator(".response .text").first.inner_text() == HOSTILE
    assert page.locator("script, img, [onclick], [onerror]").count() == 0


def test_the_page_would_run_no_script_that_slipped_in(tmp_path, browser):
    path = report([folder := hostile_run(tmp_path)])
    path.write_text(path.read_text().replace("<h1>", "<script>document.title='hit'</script><h1>"))
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert page.locator("script").count() == 1
        assert page.title() == folder.name


def test_a_thumbnail_is_drawn_whatever_its_file_is_called(tmp_path, visit):
    PIL.Image.new("RGB", (400, 200), "red").save(path := tmp_path / '"><img src=a onerror=alert(1)>.png')
    samples = [sample(1, 0, "Red", reward, images=[str(path)]) for reward in (0, 1)]
    page = visit(report([write_run(tmp_path / "run", {"reward": [1]}, samples)]), 375)
    drawn = PIL.Image.open(io.BytesIO(page.get_by_title(path.name).screenshot()))
    assert drawn.getpixel((80, 40))[:3] == pytest.approx((255, 0, 0), abs=3)
    assert page.locator("img, [onerror]").count() == 0
