"""Rows with images: the shapes that peers write, the files that users have, and what goes wrong with them."""

import base64
import io
import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import PIL.Image
import pytest

from rlhf.errors import UserError
from rlhf.generators.hf import HFGenerator
from rlhf.images.decoding import decode
from rlhf.images.image import Image
from rlhf.images.processor import Processor
from support import vision
from support.runs import read_jsonl, write_jsonl

QUESTION, ANSWER = "What is it?", "Noise."
LATER_TURNS = [{"role": role, "content": "And <image>"} for role in ("assistant", "user", "assistant")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: vision.save(name, tmp_path_factory.mktemp(name)) for name in ("smolvlm", "qwen3_vl", "gemma3")}


@pytest.fixture
def home(runner):
    """A folder of pictures and data that isn't the working directory."""
    (folder := runner.path / "set").mkdir()
    vision.write_pictures(folder)
    return folder


@pytest.fixture
def sft(runner, folders):
    def arguments(data, *overrides, family="smolvlm"):
        return "algorithm=sft", f"model.path={folders[family]}", f"data.train={data}", "train.steps=1", *overrides

    return arguments


def encoded(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def chat(*parts):
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
    ]


def row(image):
    return {"prompt": QUESTION, "completion": ANSWER, "images": image}


def test_the_shapes_that_peers_write_all_give_the_processors_own_tokens_and_the_same_image(runner, folders, home, sft):
    (home / "~2.png").write_bytes(data := (home / "2.png").read_bytes())
    text = base64.b64encode(data).decode()
    tagged = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": ANSWER}]
    sharegpt = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
    files = {
        "plain": row("2.png"),
        "absolute": row([str(home / "2.png")]),
        "windows": row("..\\set\\2.png"),
        "data-url": row(f"data:image/png;base64,{text}"),
        "trl": {"messages": chat({"type": "image"}), "images": ["2.png"]},
        "llama-factory": {"messages": tagged, "images": ["2.png"]},
        "llava": {"conversations": sharegpt, "Image": "2.png"},
        "verl": {"prompt": tagged[:1], "completion": ANSWER, "images": [{"image": (home / "2.png").as_uri()}]},
        "twice": {"messages": chat({"type": "image", "image": "2.png"}), "images": ["2.png"]},
        "spaces": row(" 2.png "),
        "tilde": row("~2.png"),
        "transformers": {"messages": chat({"type": "image", "path": "2.png"})},
        "openai": {"messages": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}})},
        "anthropic": {"messages": chat({"type": "image", "source": {"type": "base64", "data": text}})},
    }
    for name, each in files.items():
        write_jsonl(home / f"{name}.jsonl", [each])
    (home / "table.csv").write_text(f"Prompt;Completion;Images\n{QUESTION};{ANSWER};2.png\n")
    (home / "listed.csv").write_text(f"prompt,completion,images\n{QUESTION},{ANSWER},['2.png']\n")
    stored = datasets.Dataset.from_list([{"messages": chat({"type": "image"}), "images": [vision.picture(2)]}])
    stored.to_parquet(home / "trl.parquet")
    datasets.Dataset.from_list([{"messages": tagged, "images": [{"bytes": data, "path": None}]}]).to_parquet(
        home / "verl.parquet"
    )
    sources = [path for path in home.iterdir() if path.suffix != ".png"]
    listed = f"[{','.join(map(str, sources))}]"
    lines = runner.train(*sft(listed, f"train.batch_size={len(sources)}", "train.sample_groups=99")).samples()
    expected = vision.inputs(vision.processor(folders["smolvlm"]), QUESTION, [vision.picture(2)])["input_ids"]
    assert [line["prompt_ids"] for line in lines] == expected.tolist() * 18
    assert {PIL.Image.open(path).tobytes() for line in lines for path in line["images"]} == {
        vision.picture(2).tobytes()
    }


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_prompt_that_is_in_the_template_already_takes_images_too(runner, folders, home, sft, family):
    processor = vision.processor(folders[family])
    own = processor.apply_chat_template(chat({"type": "image"})[:1], add_generation_prompt=True)
    prompts = [own, f"<s><|user|>\n<image>{QUESTION}</s><|assistant|>\n"]
    data = write_jsonl(home / "rows.jsonl", [row("0.png") | {"prompt": prompt} for prompt in prompts])
    lines = runner.train(*sft(data, "train.batch_size=2", family=family)).samples()
    assert [line["prompt_ids"] for line in lines] == vision.inputs(processor, QUESTION, [vision.picture(0)])[
        "input_ids"
    ].tolist() * 2


def test_images_in_later_turns_are_read_and_not_trained_on(runner, folders, home, sft):
    messages = [*chat({"type": "image"}), *chat({"type": "image"})]
    data = write_jsonl(home / "rows.jsonl", [{"messages": messages, "images": ["0.png", "2.png"]}])
    trained = runner.train(*sft(data, "train.batch_size=1", family="qwen3_vl"))
    (line,), processor = trained.samples(), vision.processor(folders["qwen3_vl"])
    inputs = processor(
        text=[processor.apply_chat_template(messages)],
        images=[vision.picture(0), vision.picture(2)],
        add_special_tokens=False,
        return_tensors="pt",
    )
    assert line["prompt_ids"] + line["completion_ids"] == inputs["input_ids"][0].tolist()
    is_trained = np.array([False] * len(line["prompt_ids"]) + line["completion_mask"], bool)
    assert processor.decode(inputs["input_ids"][0][is_trained]) == f"{ANSWER}</s>" * 2
    labels = inputs["input_ids"].clone()
    labels[0, ~is_trained] = -100
    loss = vision.network(folders["qwen3_vl"])(**inputs, labels=labels).loss
    assert trained.steps()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_template_that_reads_only_parts_gets_text_in_parts_too(runner, folders, home, sft):
    template = vision.processor(folders["smolvlm"]).chat_template.replace("m.content is string", "false")
    (home / "parts.jinja").write_text(template)
    data = write_jsonl(home / "rows.jsonl", [row("0.png"), row(None)])
    usual = runner.train(*sft(data, "train.batch_size=2"), name="usual")
    runner.train(*sft(data, "train.batch_size=2", f"data.chat_template={home / 'parts.jinja'}")).assert_same_run(usual)


def test_a_cut_leaves_no_part_of_an_image(runner, home, sft):
    data = write_jsonl(home / "rows.jsonl", [{"messages": chat({"type": "image"}) * 2, "images": ["0.png", "1.png"]}])
    (whole,) = runner.train(*sft(data, "train.batch_size=1", family="gemma3"), name="whole").samples()
    ids = whole["prompt_ids"] + whole["completion_ids"]
    placeholder = max(set(ids), key=ids.count)
    second = len(ids) - ids[::-1].index(placeholder) - 16
    limits = "data.overlong=truncate", f"data.max_tokens={second + 8}"
    (cut,) = runner.train(*sft(data, "train.batch_size=1", *limits, family="gemma3")).samples()
    assert cut["prompt_ids"] + cut["completion_ids"] == ids[:second]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (row("none.png"), "its image is missing"),
        (row("cut.png"), "its image is damaged"),
        (row("rows.jsonl"), "unknown format"),
        (row("data:image/png;base64,AAA"), "its image is damaged"),
        (row("large.png"), "raise data.max_image_pixels"),
        (row("thin.png"), "the model's processor refuses its image"),
        (row("python:3.11"), "If the column holds no images, set data.columns.images=."),
        (row("0.png") | {"completion": LATER_TURNS}, "a turn of its reply has a place for an image"),
        (row(7), "unknown form"),
        (row("http://me:secret@127.0.0.1:9/a.png?key=secret"), "data.allow_image_urls=true"),
        (row("0.png") | {"prompt": "<image><image>"}, "it has 1 images and 2 of <image>"),
        (row(None) | {"prompt": "<image>"}, "it has 0 images and 1 of <image>"),
        (row("0.png") | {"prompt": "<|image_pad|> is no <image>."}, "the chat template doesn't show its images"),
        ({"prompt": [7, 8], "completion": [9], "images": "0.png"}, "its prompt is token ids"),
    ],
)
def test_a_faulty_image_is_an_error_that_names_the_row(runner, home, sft, bad, words):
    (home / "cut.png").write_bytes((home / "0.png").read_bytes()[:900])
    vision.picture(0, (80, 80)).save(home / "large.png")
    vision.picture(0, (1000, 4)).save(home / "thin.png")
    data = write_jsonl(home / "rows.jsonl", [row("0.png"), bad])
    message = runner.error(*sft(data, "data.max_image_pixels=5000", family="qwen3_vl"))
    assert "rows.jsonl, line 2" in message
    assert words in message
    assert "secret" not in runner.err


def test_a_url_is_fetched_only_if_that_is_allowed(runner, home, sft):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        found, lost = (
            write_jsonl(home / f"{n}.jsonl", [row(f"http://127.0.0.1:{server.server_port}/{n}.png")]) for n in (1, 9)
        )
        runner.error(*sft(found))
        assert not asked
        (line,) = runner.train(*sft(found, "data.allow_image_urls=true", "train.batch_size=1")).samples()
        assert "HTTP 404" in runner.error(*sft(lost, "data.allow_image_urls=true"), name="lost")
        server.shutdown()
    assert PIL.Image.open(line["images"][0]).tobytes() == vision.picture(1).tobytes()


def test_a_changed_image_is_changed_data_and_a_touched_one_is_not(runner, home, sft):
    data = write_jsonl(home / "rows.jsonl", [row("0.png"), row("2.png")])
    runner.train(*sft(data))
    before = (home / "0.png").read_bytes()
    vision.picture(1).save(home / "0.png")
    assert "content of data.train" in runner.error(*sft(data, "train.steps=2"))
    (home / "0.png").write_bytes(before)
    runner.train(*sft(data, "train.steps=2")).assert_same_run(runner.train(*sft(data, "train.steps=2"), name="whole"))


def test_an_image_that_turns_up_later_is_found_in_spite_of_the_cache(runner, home, sft):
    data = write_jsonl(home / "rows.jsonl", [row("0.png"), row("late.png")])
    assert len(runner.train(*sft(data, "data.max_bad_share=0.5", "train.batch_size=2")).samples()) == 1
    vision.picture(1).save(home / "late.png")
    assert len(runner.train(*sft(data, "data.max_bad_share=0.5", "train.batch_size=2"), name="later").samples()) == 2


def test_equal_files_in_two_folders_show_their_own_images(runner, home, sft, monkeypatch):
    (other := runner.path / "other").mkdir()
    vision.picture(3).save(other / "0.png")
    for folder in (home, other):
        write_jsonl(folder / "rows.jsonl", [row("0.png")])
        monkeypatch.chdir(folder)
        (line,) = runner.train(*sft("rows.jsonl", "train.batch_size=1"), name=f"run-{folder.name}").samples()
        assert line["images"] == [str(folder / "0.png")]


def test_prepared_rows_hold_no_image_and_another_process_gets_the_bytes(runner, home, sft):
    data = encoded(vision.picture(0, (300, 300)))
    datasets.Dataset.from_list([row({"bytes": data})]).to_parquet(home / "rows.parquet")
    runner.train(*sft(home / "rows.parquet", f"data.cache_dir={runner.path / 'cache'}"))
    (prepared,) = (runner.path / "cache").glob("*.arrow")
    assert prepared.stat().st_size < len(data) / 20

    image = Image.of_bytes(data, "row 1", "")
    (path := home / "a.png").write_bytes(data)
    sent = pickle.dumps(image := Image(image.digest, image.size, "row 1", str(path)))
    path.write_bytes(b"other")
    assert pickle.loads(sent).read() == data
    with pytest.raises(UserError, match=r"row 1: its image .* has changed"):
        image.open()


def test_rows_are_held_out_by_their_image_too(runner, home, sft):
    data = write_jsonl(home / "rows.jsonl", [row(f"{n}.png") for n in range(4)] * 2)
    lines = runner.train(*sft(data, "data.holdout=2", "train.batch_size=6")).samples()
    assert len({line["images"][0] for line in lines}) == 3


def test_without_images_a_tag_is_text_and_the_tower_is_not_used(runner, home, sft):
    data = write_jsonl(home / "rows.jsonl", [{"prompt": "Is <image> an SVG tag?", "completion": ANSWER}])
    trained = runner.train(*sft(data, "train.batch_size=1", family="qwen3_vl"))
    assert "Is <image> an SVG tag?" in trained.samples()[0]["prompt"]
    assert not list(trained.path.glob("checkpoints/*/description/vision.txt"))


def test_a_model_without_vision_says_that_it_is_shown_no_image(runner, home):
    data = write_jsonl(home / "rows.jsonl", [row("0.png")])
    runner.train("algorithm=sft", f"data.train={data}")
    assert "'images' isn't shown to the model" in runner.err
    assert "has no vision tower" in runner.error(
        "algorithm=sft", f"data.train={data}", "model.vision=true", name="other"
    )


def test_a_misspelt_setting_of_the_processor_is_refused(runner, home, sft):
    message = runner.error(
        *sft(write_jsonl(home / "rows.jsonl", [row("0.png")]), "+model.processor_kwargs.do_image_split=false")
    )
    assert "Did you mean do_image_splitting" in message


def test_scoring_text_needs_no_image_to_be_there(runner, home):
    data = write_jsonl(home / "rows.jsonl", [row("none.png") | {"completion": "123"}])
    scored = runner.train("algorithm=score", f"data.train={data}")
    assert read_jsonl(scored.path / "outputs.jsonl")[0]["reward"] == 0.5
    assert "have an image that no reward could look at" in runner.err


@pytest.mark.parametrize(
    ("cell", "setting", "condition"),
    [
        ("0.png", "seed=0", "image[0] == '0.png' and images[0][0].width == 32"),
        ("0.png", "data.columns.images=image", "image[0].width == 32"),
        ("0.png", "model.path={smolvlm}", "image[0].width == 32"),
        ("~5 cats", "model.path={smolvlm}", "image[0] == '~5 cats' and images == [[]]"),
    ],
)
def test_scoring_keeps_a_column_that_is_not_said_to_have_images(runner, folders, home, cell, setting, condition):
    runner.set_reward(f"def score(completions, image, images): return [float({condition})]")
    data = write_jsonl(home / "rows.jsonl", [{"prompt": QUESTION, "completion": ANSWER, "image": cell}])
    scored = runner.train("algorithm=score", f"data.train={data}", setting.format(**folders))
    assert read_jsonl(scored.path / "outputs.jsonl")[0]["reward"] == 1
    assert "no reward could look at" not in runner.err


@pytest.mark.parametrize(("algorithm", "cell"), [("sft", "python:3.11-slim"), ("pretrain", "0.png")])
def test_a_column_that_shows_the_model_nothing_leaves_its_tower_unused(runner, folders, home, algorithm, cell):
    data = write_jsonl(home / "rows.jsonl", [{"text": "Some words.", "image": cell}])
    trained = runner.train(f"algorithm={algorithm}", f"model.path={folders['gemma3']}", f"data.train={data}")
    assert "'image' isn't shown to the model" in runner.err
    assert not list(trained.path.glob("checkpoints/*/description/vision.txt"))


def test_a_prompt_that_is_rendered_again_keeps_one_frame_round_its_image(runner, folders, home, monkeypatch):
    data = write_jsonl(home / "rows.jsonl", [{"prompt": "See <image>", "images": "0.png"}])
    given = [f"model.path={folders['qwen3_vl']}", f"data.train={data}", "data.chat_template=none"]
    asked, submit = [], HFGenerator.submit
    monkeypatch.setattr(HFGenerator, "submit", lambda self, requests: asked.extend(requests) or submit(self, requests))
    runner.train("algorithm=rejection_sampling", "algorithm.condition_on=1", *given)
    start = vision.processor(folders["qwen3_vl"]).vision_start_token_id
    assert {request.prompt_ids.count(start) for request in asked} == {1}


def test_a_processor_that_lacks_a_library_is_an_error_only_if_there_are_images(runner, folders, home, monkeypatch):
    def load(*_):
        raise ImportError("\nIts processor requires the Torchvision library.")

    monkeypatch.setattr(Processor, "load", load)
    (home / "game.py").write_text(
        "from rlhf.agent import *\nclass Game(Environment):\n    def step(self, action): return Step('', 1, True)"
    )
    given = [f"model.path={folders['smolvlm']}", "environment=custom", f"environment.path={home}/game.py:Game"]
    assert len(runner.train(*given).steps()) == 2
    message = runner.error(*given, f"data.train={write_jsonl(home / 'rows.jsonl', [row('0.png')])}", name="other")
    assert "needs a library that is missing: Its processor requires the Torchvision library." in message


def test_a_photo_is_turned_by_its_exif_tag():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was turned, so the picture has to be turned clockwise
    stored = vision.picture(0)
    assert np.array_equal(decode(encoded(stored, exif=exif), ""), np.rot90(stored, -1))
    assert decode(encoded(stored, "JPEG", exif=exif), "").size == stored.size[::-1]


def _palette(**options):
    picture = PIL.Image.new("P", (4, 4), 1)
    picture.putpalette([0, 0, 0, 10, 20, 30])
    return encoded(picture, **options)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(PIL.Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (encoded(PIL.Image.new("I;16", (4, 4), 90 * 257)), (90, 90, 90)),
        (encoded(PIL.Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (_palette(), (10, 20, 30)),
        (_palette(transparency=1), (255, 255, 255)),
        (encoded(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(PIL.Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (encoded(PIL.Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
    ],
    ids=["grey", "16 bits", "1 bit", "palette", "clear palette", "clear", "half clear", "cmyk"],
)
def test_every_kind_of_picture_becomes_rgb_on_white(data, colour):
    assert decode(data, "").getpixel((1, 1)) == colour
