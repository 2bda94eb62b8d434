"""The prefix cache of `generator=hf` with images, against plain transformers."""

import pytest
import torch

from rlhf.images.image import Image, shown_in, with_placeholders
from rlhf.images.markers import marker
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.types import Request
from support import vision
from support.generation import finish, generator_of
from support.settings import job


class Family:
    """A tiny model as we run it and as transformers does, with pictures 0 to 3."""

    def __init__(self, folder):
        files = Pretrained(job(f"model.path={folder}", "model.vision=true").model)
        self.model = LanguageModelSpec(files).load(torch.device("cpu"), torch.float32)
        assert self.model.paths.packed_attention
        self.plain, self._plain_processor = vision.network(folder), vision.processor(folder)
        self._processor = files.processor
        self._images = [files.processor.measured(Image.of_picture(vision.picture(n), "a row")) for n in range(4)]
        self.row_lengths = []
        self.model.network.get_input_embeddings().register_forward_pre_hook(self._note)

    def _note(self, _, arguments):
        self.row_lengths.append(arguments[0].numel())

    def ids(self, *parts):
        """Tokenises texts, and pictures by their numbers."""
        framed = [marker(image).join(self._processor.frame) for image in self._images]
        return self._processor.token_ids("".join(framed[part] if isinstance(part, int) else part for part in parts))

    def request(self, prompt_ids):
        return Request(prompt_ids, [0, 1], 6, keeps_cache=True, images=self._images)

    def assert_plain_logprobs(self, ended):
        for request, completions in ended.items():
            pictures = [image.open() for image in shown_in(request.prompt_ids, self._images)]
            inputs = vision.inputs(self._plain_processor, "", pictures)
            inputs |= {name: (torch.tensor([request.prompt_ids]) < 0).long() for name in inputs if "token_type" in name}
            inputs |= {"input_ids": torch.tensor([with_placeholders(request.prompt_ids, self._images)])}
            for each in completions:
                expected = vision.logprobs(self.plain, inputs, each.token_ids.tolist())
                torch.testing.assert_close(torch.tensor(each.logprobs), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5", "gemma3"])
def family(request, tmp_path_factory):
    return Family(vision.save(request.param, tmp_path_factory.mktemp(request.param)))


def up_to_the_last_image(token_ids):
    return token_ids[: max(place for place, each in enumerate(token_ids) if each < 0) + 1]


@pytest.mark.parametrize("second", [0, 2], ids=["the same image", "another"])
def test_a_later_turn_adds_an_image_and_computes_only_what_is_new(family, second):
    first = family.request(family.ids("Look at this: ", 0, " What is it?"))
    with generator_of(family.model, eos_ids=[]) as generator:
        ended = finish(generator, [first])
        added = family.ids(" And ", second, "?")
        generator.submit([family.request(first.prompt_ids + ended[first][0].token_ids.tolist() + added)])
        family.row_lengths.clear()
        ended |= finish(generator, [])
    assert 1 + len(added) in family.row_lengths
    family.assert_plain_logprobs(ended)


def test_the_same_text_with_another_image_shares_nothing_past_it(family):
    asked = [family.request(family.ids("Look closely at this picture: ", n, " What is it?")) for n in (0, 1)]
    with generator_of(family.model, eos_ids=[]) as generator:
        ended = finish(generator, asked[:1]) | finish(generator, asked[1:])
    assert not (ended[asked[0]][0].logprobs == ended[asked[1]][0].logprobs).any()
    family.assert_plain_logprobs(ended)


@pytest.mark.parametrize("order", [[[0], [1], [0]], [[1], [0], [0]], [[0, 1, 2]]], ids=["first", "cached", "together"])
def test_a_prompt_may_end_in_the_last_token_of_an_image(family, order):
    whole = family.ids("Look closely at this picture: ", 2, " What is it?")
    prompts, ended = [up_to_the_last_image(whole), whole, [*up_to_the_last_image(whole), 5]], {}
    with generator_of(family.model, eos_ids=[]) as generator:
        for together in order:
            ended |= finish(generator, [family.request(prompts[n]) for n in together])
    family.assert_plain_logprobs(ended)


def test_interrupted_rows_go_on_with_their_images(family):
    asked = [family.request(family.ids("See ", *shown, " now.")) for shown in ([0], [1], [0, " and ", 2])]
    with generator_of(family.model, eos_ids=[]) as generator:
        generator.submit(asked)
        assert not [ended for _ in range(2) for ended in generator.step(lambda _: None)]
        generator.clear_cache()
        ended = finish(generator, [])
    assert len(ended) == 3
    family.assert_plain_logprobs(ended)
