"""Run folders with given contents, and what a report says."""

from html.parser import HTMLParser

import yaml

from support.runs import write_jsonl

HOSTILE = (
    """</div></title></style>"'><script>document.title='hit'</script><img src=http://127.0.0.1:1 onerror=alert(1)>"""
)


def write_run(folder, curves=(), samples=(), **settings):
    """`curves` holds each metric's values from step 1 on."""
    folder.mkdir(parents=True)
    rows = zip(*dict(curves).values(), strict=True)
    lines = [{"step": step, **dict(zip(curves, row, strict=True))} for step, row in enumerate(rows, 1)]
    write_jsonl(folder / "metrics.jsonl", lines)
    write_jsonl(folder / "samples.jsonl", samples)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder


def sample(step, group, completion, reward, **more):
    line = {"step": step, "group": group, "prompt": f"Question {group}", "completion": completion, "reward": reward}
    return line | {"completion_ids": [5]} | more


def hostile_run(folder):
    """With markup wherever a model or a user decides the text."""
    texts = {"prompt": HOSTILE, "label": HOSTILE, "answer": HOSTILE, f"reward/{HOSTILE}": 1}
    samples = [sample(1, 0, HOSTILE, reward, **texts) for reward in (0, 1)]
    samples += [sample(HOSTILE, 0, "\ud800\0", reward) for reward in (0, 1)]
    curves = {name: [1, 2] for name in ("reward", HOSTILE, f"time/{HOSTILE}", f"eval/{HOSTILE}")}
    return write_run(folder / '<b onclick="a">\'&amp;', curves, samples, model={"path": HOSTILE}, **{HOSTILE: 1})


class Page(HTMLParser):
    """`sections` holds the pieces of text under each heading, and the top of the page under ""."""

    def __init__(self, path):
        super().__init__()
        self.sections, self.elements = {"": []}, []
        self._pieces = self.sections[""]
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.isspace():  # the template's indentation
            return
        if self.lasttag == "h2":
            self._pieces = self.sections[data] = []
        elif self.lasttag not in ("style", "title", "footer"):
            self._pieces.append(data)

    def __getitem__(self, section):
        return "|".join(self.sections[section])
