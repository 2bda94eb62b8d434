"""What functions, judges and servers get of a response's images."""

import base64
import io
from dataclasses import replace

import PIL.Image
import pytest

from rlhf.errors import UserError
from rlhf.images.image import Image, ImageTokens
from rlhf.rewards.external.openrlhf import RewardRequest
from support import vision
from support.settings import response


def shown(path, *names, text="a", content="See <image>.", **columns):
    images = [
        replace(Image.of_bytes((path / name).read_bytes(), "row", name), path=str(path / name), data=None)
        for name in names
    ]
    plain = response(text, content=content, **columns)
    return replace(plain, prompt=replace(plain.prompt, images=images))


@pytest.fixture
def group(tmp_path):
    """Two responses to a prompt with a picture 16 pixels wide, and one to a prompt with none."""
    vision.write_pictures(tmp_path)
    path = str(tmp_path / "2.png")
    return [shown(tmp_path, "2.png", image=path, images=path)] * 2 + [shown(tmp_path, image=None, images=None)]


@pytest.mark.parametrize(
    ("source", "decodings"),
    [
        ("def f(images): return [sum(each.width for each in own) for own in images]", 1),
        ("def f(completions, image): return [each.width if each else 0 for each in image]", 1),
        ("def f(completions, **more): return [own[0].width if own else 0 for own in more['images']]", 1),
        ("def f(completions, **more): return [16, 16, 0]", 0),
        ("async def f(solution_str, images): return sum(each.width for each in images)", 1),
        ("def f(solution_strs, images): return [16 * len(own) for own in images]", 1),
        ("def f(queries, prompts, images): return [16 * len(own) for own in images]", 2),  # after a trial call
    ],
)
def test_a_function_gets_pictures_that_are_decoded_once(scored, function, group, monkeypatch, source, decodings):
    opened, decode = [], Image.open
    monkeypatch.setattr(Image, "open", lambda image: opened.append(image) or decode(image))
    assert scored(group, sees_images=True, function=function(source)).values == [16, 16, 0]
    assert len(opened) == decodings


def test_a_column_is_text_unless_the_run_shows_images_and_then_a_missing_one_is_an_error(scored, function, group):
    entry = function("def f(images, image): return [len(a) + len(b) for a, b in zip(images, image)]", fallback=0)
    text = response("a", images="three", image="ubuntu:24")
    missing = replace(text, prompt=replace(text.prompt, images=[Image("0" * 64, (0, 0), "line 2", fault="missing.")]))
    assert scored([text, missing], function=entry).values == [14, 14]
    with pytest.raises(UserError, match="line 2: missing"):
        scored([group[0], missing], sees_images=True, function=entry)


def test_a_run_without_images_leaves_a_default_of_that_name_alone(scored, function):
    entry = function("def f(completions, images=None): return [float(images is None)]")
    assert scored([response("a")], function=entry).values == [1]


def test_a_function_gets_the_models_own_ids_for_an_image_in_an_episode(scored, function, group):
    image = replace(group[0].images[0], tokens=ImageTokens(9, 2, None))
    given = replace(group[0], prompt=replace(group[0].prompt, images=[image]))
    given.completion.token_ids[:] = image.id
    assert scored([given], function=function("def f(completion_ids): return [sum(completion_ids[0])]")).values == [18]


def picture_in(url):
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,"))))


def test_a_judge_gets_upright_images_in_their_places_unless_it_is_to_get_none(server, scored, group, tmp_path):
    (exif := PIL.Image.Exif())[0x0112] = 6
    vision.picture(0).save(tmp_path / "turned.jpg", exif=exif)
    (tmp_path / "judge.txt").write_text("Q: {prompt} A: {completion}")
    mock = server(*[{"choices": [{"message": {"content": "Score: 1"}}]}] * 2, (400, "Not a multimodal model"))
    entry = {"url": mock.url, "prompt_file": str(tmp_path / "judge.txt")}
    given = [shown(tmp_path, "2.png", "turned.jpg", content="<image> or <image>?", text="<image>")]
    scored(given, judge=entry)
    parts = mock.seen[0].body["messages"][0]["content"]
    assert [part["text"] for part in parts[::2]] == ["Q: ", " or ", "? A: <image>"]
    first, second = (picture_in(part["image_url"]["url"]) for part in parts[1::2])
    assert (first.tobytes(), second.size) == (vision.picture(2).tobytes(), (24, 32))
    scored(given, judge=entry | {"images": False})
    assert mock.seen[1].body["messages"][0]["content"] == "Q: <image> or <image>? A: <image>"
    with pytest.raises(UserError, match=r"reward\.judge\.images=false"):
        scored(given, judge=entry)


def test_a_server_finds_the_response_and_gets_images_if_asked_but_reads_no_file(server, scored, group, tmp_path):
    mock = server({"rewards": [1, 1, 1]})
    given = [replace(each, decode=lambda ids: "See ." * (len(ids) > 2) + "a</s>") for each in group]
    scored(given, remote={"url": mock.url})
    scored(given, remote={"url": mock.url, "images": True})
    assert "images" not in mock.seen[0].body
    received = RewardRequest.model_validate(mock.seen[1].body).responses()
    assert [each.images for each in received] == [each.images for each in group]
    assert received[0].text == "a"
    for url, cause in {str(tmp_path / "0.png"): "as a data URL", "data:,no": "damaged"}.items():
        with pytest.raises(UserError, match=rf"images\[0\].*{cause}"):
            RewardRequest(query=["a"], images=[[url]]).responses()
