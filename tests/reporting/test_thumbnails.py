import base64
import io
import re

import PIL.Image
import pytest

from rlhf.report import report
from support import vision
from support.reports import Page, sample, write_run
from support.runs import write_jsonl


def embedded(path):
    found = re.findall(r"url\(data:image/jpeg;base64,([^)]*)\)", path.read_text())
    return [PIL.Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


def names(page):
    return [attributes["title"] for _, attributes in page.elements if "thumbnail" in attributes.get("class", "")]


def report_of(folder, **more):
    return report([write_run(folder / "run", {"reward": [1]}, [sample(1, 0, "It", n, **more) for n in (0, 1)])])


def test_images_stand_in_their_places_small_and_embedded_once(tmp_path):
    for name, size in [("red", (2000, 1000)), ("blue", (50, 100))]:
        PIL.Image.new("RGB", size, name).save(tmp_path / f"{name}.png")
    images = [str(tmp_path / f"{name}.png") for name in ("red", "blue", "red")]
    path = report_of(tmp_path, prompt="Is <image> like <image> or <image>?", images=images)
    assert names(page := Page(path)) == ["red.png", "blue.png", "red.png"]
    assert "Is | like | or |?" in page["Responses"]
    red, blue = embedded(path)
    assert (red.size, blue.size) == ((320, 160), (50, 100))
    assert red.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)


def test_an_observation_has_its_own_image(tmp_path):
    vision.write_pictures(tmp_path)
    turns = [{"role": "assistant", "content": "Show me"}]
    turns += [{"role": "user", "content": "Here: <image>", "images": [str(tmp_path / "1.png")]}]
    assert names(Page(report_of(tmp_path, turns=turns, images=[str(tmp_path / "0.png")]))) == [
        "0.png",
        "1.png",
        "1.png",
    ]


def test_a_file_that_is_gone_or_is_no_image_gets_a_note(tmp_path):
    (tmp_path / "notes.png").write_text("Not for the page")
    path = report_of(tmp_path, images=[str(tmp_path / "<b>gone.png"), str(tmp_path / "notes.png")])
    assert "[image missing: <b>gone.png][image unreadable: notes.png]" in Page(path)["Responses"]
    assert not embedded(path)


@pytest.mark.parametrize("algorithm", ["grpo", "generate"])
def test_a_runs_own_report_shows_its_images(runner, algorithm):
    vision.write_pictures(runner.path)
    data = write_jsonl(runner.path / "pictures.jsonl", vision.PROMPTS[3:4] * 4)
    folder = vision.save("smolvlm", runner.path / "start")
    run = runner.train(f"algorithm={algorithm}", f"model.path={folder}", f"data.train={data}")
    assert names(Page(run.path / "report.html"))[:2] == ["0.png", "2.png"]
    assert [each.size for each in embedded(run.path / "report.html")] == [(32, 24), (16, 40)]
