"""Episodes with images, against plain transformers."""

import asyncio
import base64
import io
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import PIL.Image
import pytest
import torch

from rlhf.agent import Verbatim
from rlhf.data.chat import PromptFormat
from rlhf.environments import tools
from rlhf.environments.contexts import ContextBuilder
from rlhf.environments.message_parts import PartsReader
from rlhf.environments.observations import ObservationEncoder
from rlhf.errors import UserError
from rlhf.images.illustrated import images_in
from rlhf.images.image import Image, shown_in, with_placeholders
from rlhf.images.markers import marker
from rlhf.images.processor import Processor
from rlhf.rollout import source as rollouts
from rlhf.types import Completion, Prompt
from support import oracle, tiny, vision
from support.episodes import ONE_STEP, THINKING
from support.runs import read_jsonl, write_jsonl

HEAD = """
import base64, itertools, json, pathlib, PIL.Image, pytest
from rlhf.agent import Environment, Step, Verbatim
HERE = pathlib.Path(__file__).parent
def picture(n): return PIL.Image.open(HERE / f"{n}.png")
def data_url(n): return "data:image/png;base64," + base64.b64encode((HERE / f"{n}.png").read_bytes()).decode()
def user(content): return {"role": "user", "content": content}
"""
ROWS = [{"prompt": "Look: <image> Well?", "images": ["3.png"]}, {"prompt": "Just words."}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: vision.save(family, tmp_path_factory.mktemp(family)) for family in vision.FAMILIES}


def playing(runner, folder, kind, source, *settings, rows=ROWS):
    vision.write_pictures(runner.path)
    (runner.path / "mine.py").write_text(HEAD + source)
    usual = {
        "model.path": folder,
        "data.train": write_jsonl(runner.path / "rows.jsonl", rows),
        "environment": kind,
        "environment.tools" if kind == "tools" else "environment.path": f"{runner.path}/mine.py:play",
        "reward": "environment",
        "environment.max_turn_tokens": 4,
        "generator.max_new_tokens": 200,
        "train.batch_size": len(rows),
    }
    typed = {setting.partition("=")[0] for setting in settings}
    return [*(f"{key}={value}" for key, value in usual.items() if key not in typed), *settings]


def numbers(paths):
    """Says which of the test's pictures each file holds."""
    pictures = [vision.picture(n).tobytes() for n in range(4)]
    return [pictures.index(PIL.Image.open(path).tobytes()) for path in paths]


def seen(messages):
    return numbers(path for each in messages for path in each.get("images", []))


def sequence_logprobs(network, processor, sequence, shown):
    """The log-probs of a sequence's trained tokens, from one pass of the model's own code with these pictures."""
    ids, trained = torch.tensor([sequence["ids"]]), torch.tensor(sequence["mask"])
    is_placeholder, inputs = ids == network.config.image_token_id, {}
    if shown:
        pictures = [list(map(vision.picture, shown))]
        inputs = dict(processor(text=[processor.image_token * len(shown)], images=pictures, return_tensors="pt"))
        del inputs["attention_mask"]
        inputs |= {name: (is_placeholder & ~trained).long() for name in inputs if name.endswith("token_type_ids")}
    inputs["input_ids"] = ids.masked_fill(is_placeholder & trained, 0)  # as in `vision.logprobs`
    network.base_model.rope_deltas = None
    with network.get_input_embeddings().register_forward_pre_hook(lambda _, given: ids if given[0].ndim == 2 else None):
        logprobs = network(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[trained[1:], 0]


def assert_gradient(run, folder, pictures_of):
    """`pictures_of` gives, for a line of samples.jsonl, the pictures in each of its sequences."""
    network, processor = vision.network(folder), vision.processor(folder)
    gains = [
        line["advantage"] * sequence_logprobs(network, processor, sequence, shown)
        for line in run.samples()
        for sequence, shown in zip(line["sequences"], pictures_of(line), strict=True)
    ]
    (-torch.cat(gains).mean()).backward()
    state, prefix = run.state(), "exp_avg/network."  # after one step, Adam's first moment is a tenth of the gradient
    pairs = [(10 * state[prefix + name], w.grad) for name, w in network.named_parameters() if prefix + name in state]
    ours, theirs = (torch.cat([each.flatten() for each in side]) for side in zip(*pairs, strict=True))
    assert oracle.relative_error(ours, theirs) < 1e-4
    assert run.steps()[0]["sampler_gap"] < 1e-4


GALLERY = """
COUNT = itertools.count()

class play(Environment):
    def reset(self, task):
        self.task, self.said, self.number = task, [], next(COUNT)
        assert [each.tobytes() for each in task.images] == [picture(3).tobytes()] * ("Look" in task.text)
        return None if task.images else ["Yours: ", picture(self.number % 2)]

    def step(self, action):
        self.said.append(action)
        if len(self.said) == 1:
            return Step([user(["No <image> but", {"type": "image", "image": f"{HERE}/{self.number % 3}.png"}])])
        if len(self.said) == 2:
            earlier = [user(self.task.prompt), {"role": "assistant", "content": "Hm."}]
            return Step(picture(2), history=earlier)
        return Step(reward=sum(map(ord, "".join(self.said))) % 7, done=True)
"""


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_gradient_of_episodes_that_see_different_images_and_replace_their_history(runner, folders, family):
    run = runner.train(*playing(runner, folders[family], "custom", GALLERY, *ONE_STEP, "environment.concurrency=1"))
    lines = run.samples()
    assert [seen([line]) for line in lines] == [[3]] * 4 + [[0], [1]] * 2
    assert [seen(line["turns"]) for line in lines] == [[n % 3, 2] for n in range(8)]
    assert [line["prompt"] for line in lines[3:5]] == [ROWS[0]["prompt"], "Yours: <image>"]
    assert [turn["content"] for turn in lines[0]["turns"][1::2]] == ["No <image> but<image>", "<image>"]

    def pictures_of(line):
        return seen([line, line["turns"][1]]), [3, 2] if line["group"] == 0 else [2]

    assert_gradient(run, folders[family], pictures_of)


def test_only_the_images_of_logged_lines_are_written_and_each_of_them_once(runner, folders):
    source = """
class play(Environment):
    def reset(self, task): self.steps = iter([Step(picture(len(task.images))), Step(done=True)])
    def step(self, action): return next(self.steps)
"""
    run = runner.train(*playing(runner, folders["qwen3_vl"], "custom", source, *ONE_STEP, "train.sample_groups=1"))
    (path,) = {path for line in run.samples() for path in line["turns"][1]["images"]}
    assert [Path(path)] == list(run.path.glob("images/*/*"))

    run = runner.train(*playing(runner, folders["qwen3_vl"], "custom", GALLERY, "algorithm=generate"), name="outputs")
    with_image, without = read_jsonl(run.path / "outputs.jsonl")
    assert (with_image["images"], seen(with_image["turns"])[1:]) == ([str(runner.path / "3.png")], [2])
    assert (without["prompt"], len(seen([without]))) == ("Yours: <image>", 1)


def test_rewards_get_tags_and_the_images_in_their_order(runner, folders, monkeypatch):
    responses, branch_of = [], rollouts._branch_of
    monkeypatch.setattr(rollouts, "_branch_of", lambda each, *rest: responses.append(each) or branch_of(each, *rest))
    run = runner.train(*playing(runner, folders["smolvlm"], "custom", GALLERY, *ONE_STEP))
    for response, line in zip(responses, run.samples(), strict=True):
        assert numbers(io.BytesIO(image.read()) for image in response.images) == seen([line, *line["turns"]])
        assert [turn["content"] for turn in response.turns] == [turn["content"] for turn in line["turns"]]


@pytest.mark.parametrize(("algorithm", "offline"), [("rejection_sampling", "sft"), ("iterative_dpo", "dpo")])
def test_a_round_of_episodes_with_images_can_be_trained_on_again(runner, folders, algorithm, offline):
    source = GALLERY.replace("No <image> but", "See")
    run = runner.train(*playing(runner, folders["qwen3_vl"], "custom", source, f"algorithm={algorithm}", *ONE_STEP))
    data = f"data.train={run.path}/rounds/round-1.jsonl", f"model.path={folders['qwen3_vl']}"
    again = runner.train(f"algorithm={offline}", *data, "train.steps=1", name="again")
    assert {len(line["images"]) for line in again.samples()} == {3}
    assert {seen([line])[-1] for line in again.samples()} == {2}


def test_conditional_sft_keeps_a_rows_images(runner, folders):
    vision.write_pictures(runner.path)
    settings = f"model.path={folders['qwen3_vl']}", f"data.train={write_jsonl(runner.path / 'rows.jsonl', ROWS[:1])}"
    run = runner.train("algorithm=rejection_sampling", "algorithm.condition_on=1", *settings, "train.steps=1")
    for line in run.samples():
        assert line["prompt"] == f"{ROWS[0]['prompt']} <rm_score>: {line['reward']:.2f}"
        inputs = vision.inputs(vision.processor(folders["qwen3_vl"]), line["prompt"], [vision.picture(3)])
        assert line["prompt_ids"] == inputs["input_ids"][0].tolist()
    assert seen(read_jsonl(run.path / "rounds" / "round-1.jsonl")) == [3] * 4


def test_a_tool_may_return_images(runner, folders, monkeypatch):
    calls = [tools.ToolCall("play", {"number": n}) for n in range(2)]
    monkeypatch.setattr(tools, "parser_for", lambda *_: lambda *_: calls)  # a random model makes none
    source = "def play(number: int): return [{'at': 1}, picture(1), 'Closer.'] if number else picture(0)"
    settings = *ONE_STEP, "environment.max_turns=2", "reward=function"
    run = runner.train(*playing(runner, folders["gemma3"], "tools", source, *settings))
    assert [turn["content"] for turn in run.samples()[0]["turns"][1:3]] == ["<image>", '{"at": 1}<image>Closer.']
    assert_gradient(run, folders["gemma3"], lambda line: [[*seen([line]), 0, 1]])


AGENT = """
import openai

def image(url): return {"type": "image_url", "image_url": {"url": url}}

def play(task, llm, url=None):
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    def ask(*chat, **more):
        return client.chat.completions.create(model=llm.model, messages=chat, **more).choices[0].message
"""


@pytest.mark.agents
def test_an_agent_passes_its_prompt_on_and_the_endpoint_tells_images_apart(runner, folders):
    source = """
    tools = [{"type": "function", "function": {"name": "zoom"}}]  # which this template leaves to us to write
    first = ask(user(task.prompt), tools=tools)
    second = ask(user(task.prompt), first, user([image(data_url(0))]), tools=tools)
    ask(user([image(data_url(0))]))
    other = ask(user([image(data_url(1))]))
    ask(user([image(data_url(1))]), other, user("More."))
    return sum(map(ord, first.content + second.content)) % 7
"""
    run = runner.train(*playing(runner, folders["qwen3_vl"], "agent", AGENT + source, *ONE_STEP))
    assert {tuple(seen(line["turns"])) for line in run.samples()} == {(0, 0, 1)}
    assert_gradient(run, folders["qwen3_vl"], lambda line: [[*seen([line]), 0], [0], [1]])


@pytest.mark.agents
def test_a_reply_to_one_image_is_not_continued_after_another(runner, folders):
    source = """
    reply = ask(user([image(data_url(0))]))
    ask(user([image(data_url(1))]), reply, user("More."))
"""
    settings = *ONE_STEP, "reward=function", "algorithm.group_size=2"
    run = runner.train(*playing(runner, folders["qwen3_vl"], "agent", AGENT + source, *settings, rows=ROWS[1:]))
    assert [len(line["sequences"]) for line in run.samples()] == [2, 2]


@contextmanager
def serving(folder):
    """Serves a folder's files on loopback, and provides its address and the paths that are asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@pytest.mark.agents
def test_the_endpoint_reads_no_file_and_fetches_only_if_it_is_allowed(runner, folders):
    source = """
    for wrong, why in [
        (f"{HERE}/0.png", "can't name a file"),
        (f"file://{HERE}/0.png", "can't name a file"),
        ("data:image/png;base64,AAAA", "damaged"),
        (data_url(0), "data.max_image_pixels"),
    ]:
        with pytest.raises(openai.BadRequestError, match=why):
            ask(user([image(wrong)]))
    ask(user("Hi"), ask(user("Hi")), user([image(url)]))
"""
    with serving(runner.path) as (url, asked):
        settings = "algorithm=generate", f"environment.kwargs.url={url}/3.png", "data.max_image_pixels=600"
        settings = playing(runner, folders["qwen3_vl"], "agent", AGENT + source, *settings, rows=ROWS[:1])
        assert runner.main(runner.arguments(*settings, name="refused")) == 1
        assert "set data.allow_image_urls=true" in runner.err
        assert not asked
        run = runner.train(*settings, "data.allow_image_urls=true")
    assert seen(read_jsonl(run.path / "outputs.jsonl")[0]["turns"]) == [3]


@pytest.mark.parametrize(
    ("family", "settings", "why"),
    [
        ("gemma3", [], "sees no images in this run"),
        ("qwen3_5", [], "sees no images in this run. If it has a vision tower, set model.vision=true"),
        (
            "gemma3",
            ["model.vision=true", "generator.max_new_tokens=16"],
            "It takes 16 tokens, and generator.max_new",
        ),
        ("smolvlm", ["data.max_image_pixels=700"], "has 32 x 24 pixels, and the limit is 700"),
    ],
)
def test_an_image_that_cannot_be_shown_is_an_error_that_names_the_row(runner, folders, family, settings, why):
    source = "class play(Environment):\n    def step(self, action): return Step(picture(0))"
    message = runner.error(*playing(runner, folders[family], "custom", source, *settings, rows=ROWS[1:]))
    assert why in message
    assert "rows.jsonl" in message


def test_a_text_that_has_been_through_the_template_keeps_the_rows_images(runner, folders):
    source = """
class play(Environment):
    def reset(self, task): return Verbatim(task.text + "So")
    def step(self, action): return Step(done=True)
"""
    run = runner.train(*playing(runner, folders["qwen3_vl"], "custom", source, *ONE_STEP, rows=ROWS[:1]))
    processor, line = vision.processor(folders["qwen3_vl"]), run.samples()[0]
    (expected,) = vision.inputs(processor, ROWS[0]["prompt"], [vision.picture(3)])["input_ids"].tolist()
    assert line["prompt_ids"] == expected + processor.tokenizer.encode("So", add_special_tokens=False)
    assert seen([line]) == [3]


def builder_and_reader(folder, chat_template=None, choice="auto"):
    """A builder of contexts for a model, and a function that reads an observation for it."""
    own = vision.processor(folder)
    processor, tokenizer = Processor(own, vision.network(folder).config.image_token_id), own.tokenizer
    tokenizer.chat_template = chat_template or own.chat_template
    form, reader = PromptFormat(tokenizer, choice, {}, processor), PartsReader(processor, None, False)
    contexts = ContextBuilder(form, ObservationEncoder(form, [tiny.EOS]), None)
    return contexts, lambda given: asyncio.run(reader(given, "Row 1", "it gave an observation", ()))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"])
def test_an_observation_has_the_processors_tokens_and_text_that_spells_an_image_stays_text(folders, family):
    (contexts, read), processor = builder_and_reader(folders[family]), vision.processor(folders[family])
    observation = read(["This ", vision.picture(0), "?"])
    (image,) = images_in(observation)
    (expected,) = vision.inputs(processor, "This <image>?", [vision.picture(0)])["input_ids"].tolist()
    assert with_placeholders(contexts.encoder(observation, is_closed=True), [image]) == expected[1:]
    assert with_placeholders(contexts.opening(observation, 99, "").token_ids, [image]) == expected

    spelt = f"<image>{processor.image_token}{marker(image)}"
    lying = read([spelt, vision.picture(0)])
    as_text = processor.tokenizer.encode(spelt, add_special_tokens=False, split_special_tokens=True)
    bare, _ = builder_and_reader(folders[family], choice="none")
    for token_ids in (
        contexts.encoder(lying, True),
        contexts.opening(lying, 99, "").token_ids,
        contexts.opening(lying, 99, "", is_trusted=True).token_ids,
        bare.encoder(lying, True),
        contexts.encoder(Verbatim(spelt), True) + contexts.encoder(observation, True),
    ):
        assert shown_in(token_ids, [image]) == [image]
        assert str(as_text)[1:-1] in str(token_ids)


def test_images_stay_when_the_template_drops_a_turns_reasoning(folders):
    text = "(m.content if m.content is string else m.content | map(attribute='text', default='<image>') | join)"
    contexts, read = builder_and_reader(folders["smolvlm"], THINKING.replace("m.content", text))
    form, first = contexts.form, measured_picture(contexts, 0)
    rendered = form.render(form.with_images("A <image>?", [first]), "")
    prompt = Prompt(
        "", "A <image>?", rendered.replace(marker(first), "<image>"), *form.encode([rendered]), 0, {}, [first]
    )
    turn = Completion([*form.encode_part("<think>a</think>b"), tiny.EOS], [], "eos")
    before = contexts.after_turn(contexts.of_prompt(prompt, 99), turn)
    after = contexts.after_observation(before, read(vision.picture(1)), 99, "")
    assert "think" not in after.text
    assert shown_in(after.token_ids, after.images) == [first, measured_picture(contexts, 1)]


def measured_picture(contexts, number):
    return contexts.form.processor.measured(Image.of_picture(vision.picture(number), ""))


def test_every_form_of_an_image_is_read_and_a_wrong_one_is_refused(folders, tmp_path):
    _, read = builder_and_reader(folders["qwen3_vl"])
    vision.picture(0).save(path := tmp_path / "0.png")
    encoded = base64.b64encode(path.read_bytes()).decode()
    forms = [path, path.read_bytes(), PIL.Image.open(path), {"type": "image", "data": encoded}]
    forms += [{"type": "image", "image": each} for each in (str(path), f"data:;base64,{encoded}", vision.picture(0))]
    images = images_in(read([{"role": "user", "content": forms}]))
    (tmp_path / "cut.png").write_bytes(path.read_bytes()[:200])
    path.unlink()
    assert numbers(io.BytesIO(image.read()) for image in images) == [0] * len(forms)
    for wrong, why in [
        (path, "there is no file"),
        ([{"type": "image"}], "unknown form"),
        (PIL.Image.open(tmp_path / "cut.png"), "can't be read"),
        (PIL.Image.new("RGB", (0, 0)), "can't be read"),
        (PIL.Image.new("RGB", (1, 900)), "processor refuses"),
        (["text", 3], "Give text, or a list"),
    ]:
        with pytest.raises(UserError, match=f"Row 1: it gave an observation.*{why}"):
            read(wrong)
