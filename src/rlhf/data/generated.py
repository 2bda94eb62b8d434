"""The built-in `generated:` tasks, which need no download. Each function returns its rows by split."""

import io
import random
from collections.abc import Callable
from itertools import combinations, product
from typing import Any

from PIL import Image, ImageDraw

Splits = dict[str, list[dict[str, Any]]]

_HELD_OUT_PAIRS = 50

_PRODUCTS, _HELD_OUT_PRODUCTS = 2100, 100
_PRODUCT_QUESTIONS = (
    "What is {} times {}?",
    "Find the product of {} and {}.",
    "A box holds {} nails. How many nails are in {} boxes?",
    "A hall has {} rows of {} seats. How many seats is that?",
)

_PICTURES, _HELD_OUT_PICTURES, _MOST_SHAPES = 350, 140, 7
_CELLS, _CELL_PIXELS = 4, 64  # a picture is a square grid, with at most one shape in each cell
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")

_WORD_LISTS, _HELD_OUT_WORD_LISTS, _HELD_OUT_WORDS = 2000, 200, 30
_WORDS = (
    *("apple", "bread", "cheese", "milk", "rice", "salt", "sugar", "tea", "butter", "egg", "honey", "lemon", "soup"),
    *("cat", "dog", "horse", "bird", "fish", "mouse", "sheep", "wolf", "bear", "lion", "duck", "snake", "frog", "goat"),
    *("river", "lake", "hill", "forest", "stone", "sand", "snow", "rain", "wind", "cloud", "moon", "star", "fire"),
    *("table", "chair", "door", "window", "lamp", "bed", "clock", "mirror", "cup", "plate", "knife", "box", "key"),
    *("car", "train", "boat", "road", "bridge", "tower", "church", "school", "farm", "market", "garden", "castle"),
    *("shirt", "hat", "shoe", "coat", "ring", "bag", "book", "pen", "paper", "map", "letter", "ball", "drum", "rope"),
    *("king", "queen", "doctor", "teacher", "baby", "friend", "soldier", "farmer", "hand", "foot", "nose", "heart"),
    *("tree", "leaf", "flower", "grass", "seed", "gold", "iron", "glass", "wood", "winter", "summer", "night", "song"),
)

_LEADS = (
    *("I saw this movie last night, and", "We went to the cinema on Friday, and", "After reading the book, I thought"),
    *("To be honest,", "In this sequel,", "For a film from the nineties,", "I had heard a lot about it, but"),
    *("On a second viewing,", "My brother rented this one, and", "Compared with the original,", "All in all,"),
    *("For a low-budget horror film,", "As far as comedies go,", "It is three hours long, and", "I have to say that"),
    *("I didn't know what to expect, and", "From the first minute,", "Whatever the critics say,"),
    *("Having just left the theater, I think", "In this remake,"),
)
_SUBJECTS = (
    *("acting", "plot", "script", "ending", "music", "cast", "story", "dialogue", "direction", "pacing", "villain"),
    *("camera work", "whole thing", "lead actress", "second half", "opening scene"),
)
_HELD_OUT_LEADS = 4
_DEGREES = ("", " really", " quite", " simply", " truly", " just")
_KIND = ("wonderful", "brilliant", "superb", "delightful", "excellent", "charming", "moving", "great", "beautiful")
_HARSH = ("terrible", "boring", "awful", "dreadful", "dull", "clumsy", "tedious", "weak", "forgettable")


def addition() -> Splits:
    """Returns sums of two different numbers from 1 to 20. A held-out pair is not trained on in either order."""
    pairs = list(combinations(range(1, 21), 2))
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": f"What is {a} + {b}?", "label": a + b} for pair in pairs for a, b in (pair, pair[::-1])]
    return {"train": rows[2 * _HELD_OUT_PAIRS :], "test": rows[: 2 * _HELD_OUT_PAIRS]}


def multiplication() -> Splits:
    """Returns products of two different three-digit numbers. A held-out pair is not trained on in either order."""
    draw = random.Random(0)
    pairs = [draw.sample(pair, 2) for pair in draw.sample(list(combinations(range(100, 1000), 2)), _PRODUCTS)]
    rows = [{"prompt": draw.choice(_PRODUCT_QUESTIONS).format(a, b), "label": a * b} for a, b in pairs]
    return {"train": rows[_HELD_OUT_PRODUCTS:], "test": rows[:_HELD_OUT_PRODUCTS]}


def reversed_words() -> Splits:
    """Returns lists of three to five words, labelled with their reverse. The test split has words of its own."""
    draw = random.Random(0)
    words = draw.sample(_WORDS, len(_WORDS))

    def rows(choices: list[str], count: int) -> list[dict[str, Any]]:
        lists = [draw.sample(choices, draw.randint(3, 5)) for _ in range(count)]
        return [{"prompt": f"Reverse these words: {' '.join(each)}.", "label": " ".join(each[::-1])} for each in lists]

    return {
        "train": rows(words[_HELD_OUT_WORDS:], _WORD_LISTS),
        "test": rows(words[:_HELD_OUT_WORDS], _HELD_OUT_WORD_LISTS),
    }


def shuffled_words() -> Splits:
    """Returns the prompts of `reversed_words` with replies in a random order, which teach SFT the format alone."""
    draw = random.Random(1)

    def reply(words: list[str]) -> str:
        return f"Reversed: {' '.join(draw.sample(words, len(words)))}"

    return {
        split: [{"prompt": row["prompt"], "completion": reply(row["label"].split())} for row in rows]
        for split, rows in reversed_words().items()
    }


def review_openings() -> Splits:
    """Returns the first words of film reviews, which leave the verdict open. The test split starts differently."""
    rows = [{"prompt": f"{lead} the {subject}"} for lead, subject in product(_LEADS, _SUBJECTS)]
    held_out = _HELD_OUT_LEADS * len(_SUBJECTS)
    return {"train": rows[:-held_out], "test": rows[-held_out:]}


def review_pairs() -> Splits:
    """Returns preference pairs: each review's opening with a kind ending as chosen, and a harsh one as rejected."""
    draw = random.Random(0)

    def ending(verdicts: tuple[str, ...]) -> str:
        return f" was{draw.choice(_DEGREES)} {draw.choice(verdicts)}."

    return {
        split: [row | {"chosen": ending(_KIND), "rejected": ending(_HARSH)} for row in rows]
        for split, rows in review_openings().items()
    }


def reviews() -> Splits:
    """Returns prompts and completions for SFT: both endings of each of `review_pairs`."""
    return {
        split: [{"prompt": row["prompt"], "completion": row[side]} for row in rows for side in ("chosen", "rejected")]
        for split, rows in review_pairs().items()
    }


def counting() -> Splits:
    """Returns pictures of 1 to 7 circles and squares, each count equally often, under one and the same question."""
    draw, question = random.Random(0), "How many shapes are in the picture? Answer with a number."
    counts = [1 + number % _MOST_SHAPES for number in range(_PICTURES)]
    rows = [{"prompt": question, "images": [{"bytes": _shapes(count, draw)}], "label": count} for count in counts]
    return {"train": rows[_HELD_OUT_PICTURES:], "test": rows[:_HELD_OUT_PICTURES]}


def _shapes(count: int, draw: random.Random) -> bytes:
    """Draws shapes of many sizes and colours that don't touch, and returns the picture as a PNG."""
    picture = Image.new("RGB", (_CELLS * _CELL_PIXELS,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for cell in draw.sample(list(product(range(_CELLS), repeat=2)), count):
        size = draw.randint(24, 48)
        left, top = (place * _CELL_PIXELS + draw.randint(4, _CELL_PIXELS - size - 4) for place in cell)
        draw.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=draw.choice(_COLOURS))
    picture.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


TASKS: dict[str, Callable[[], Splits]] = {
    task.__name__: task
    for task in (
        *(addition, multiplication, reversed_words, shuffled_words),
        *(review_openings, review_pairs, reviews, counting),
    )
}
