"""What tests of environments and agents share: models that are taught a script, and an oracle for `sequences`."""

import itertools

import torch

from support import oracle, tiny
from support.online_oracle import load

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
TAGGED_JSON = f'<c>{{"name": "{NAME}", "arguments": {ARGUMENTS}}}</c>'
# Like Qwen3's, it keeps reasoning only in the turns since the user last spoke.
THINKING = (
    "{{ bos_token }}{% for m in messages %}{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}"
    "{% set inline = m.content.rpartition('</think>') %}"
    "{% set thought = m.reasoning_content or inline[0].removeprefix('<think>') %}"
    "{% if thought and 'user' not in messages[loop.index0:] | map(attribute='role') %}<think>{{ thought }}</think>"
    "{% endif %}{{ inline[2] }}{{ eos_token }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
ONE_STEP = ["train.steps=1", "optimizer.max_grad_norm=1e6"]


def template(call, most=9):
    return (
        "{{ bos_token }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}"
        "{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ '=' if m.role == 'tool' }}{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{{{{ raise_exception('too many') if loop.index > {most} }}}}{call}"
        "{% endfor %}{{ eos_token }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )


def call(name, arguments):
    return f'<c>{{"name": "{name}", "arguments": {arguments}}}</c>'


def teach(folder, chat_template, texts):
    """Saves a model that has learnt these texts by heart."""
    tokenizer, network = tiny.tokenizer(chat_template), tiny.network("llama", hidden_size=64, initializer_range=0.05)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    adam = torch.optim.Adam(network.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(150):
        adam.zero_grad()
        network(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        adam.step()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def shown(sample):
    """Each sequence as text, with its trained tokens between braces."""

    def parts(sequence):
        for is_trained, run in itertools.groupby(zip(sequence["mask"], sequence["ids"], strict=True), lambda x: x[0]):
            text = "".join(tiny.TOKENS[token] for _, token in run)
            yield f"{{{text}}}" if is_trained else text

    return ["".join(parts(sequence)) for sequence in sample["sequences"]]


def assert_gradient_of_sequences(run, start):
    """Checks the gradient of a run of `ONE_STEP` against plain transformers, one sequence at a time."""
    network, gains = load(start), []
    for _, members in itertools.groupby(run.samples(), lambda sample: sample["group"]):
        group = list(members)
        advantages = oracle.advantages([sample["reward"] for sample in group]) if group[1:] else [0]
        for sample, advantage in zip(group, advantages, strict=True):
            for sequence in sample["sequences"]:
                logprobs = oracle.logprobs(network, sequence["ids"][:1], sequence["ids"][1:])
                gains.append(advantage * logprobs[torch.tensor(sequence["mask"][1:])])
    (-torch.cat(gains).mean()).backward()
    state = run.state()  # after one step, Adam's first moment is a tenth of the gradient
    found = torch.cat([10 * state[f"exp_avg/network.{name}"].flatten() for name, _ in network.named_parameters()])
    assert oracle.relative_error(found, oracle.gradient(network)) < 1e-4
    (line,) = run.steps()
    assert line["response_tokens"] == len(torch.cat(gains))
    assert line["sampler_gap"] < 1e-4
