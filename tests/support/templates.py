"""Chat templates in the styles of four families, none with generation marks, and a tokenizer for any text."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_QWEN = """
{%- set own = messages[0].role == 'system' %}
{{- '<start>system\\n' ~ (messages[0].content if own else 'Be helpful.') }}
{%- for tool in tools or [] %}{{ '\\n' ~ tool | tojson }}{% endfor %}{{ '<end>\\n' }}
{%- set asked = namespace(last=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ '<start>user\\n' ~ m.content ~ '<end>\\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<start>user' if loop.previtem.role != 'tool' }}{{ '\\n<result>' ~ m.content ~ '</result>' }}
    {{- '<end>\\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif m.role == 'assistant' %}{{ '<start>assistant\\n' }}WORDS
    {%- for call in m.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}{{ '<end>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start>assistant\\n' }}
  {{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}
{%- endif %}"""

# Reasoning stays only in the turns since the user last spoke, and the last turn always has a place for it.
_THINKING = """
    {%- set inline = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or inline[0].removeprefix('<think>') %}
    {%- if loop.index0 > asked.last and (loop.last or thought) %}{{ '<think>\\n' ~ thought ~ '\\n</think>\\n\\n' }}
    {%- endif %}{{ inline[2] }}"""

_LLAMA3 = """
{{- bos_token }}
{%- if tools %}{{ '<start>tools<body>\\n\\n' ~ tools | tojson ~ '<end>' }}{% endif %}
{%- for m in messages %}{{ '<start>' ~ ('ipython' if m.role == 'tool' else m.role) ~ '<body>\\n\\n' }}
  {{- m.tool_calls | map(attribute='function') | map('tojson') | join(';') if m.tool_calls else m.content | trim }}
  {{- '<end>' }}
{%- endfor %}{{ '<start>assistant<body>\\n\\n' if add_generation_prompt }}"""

_GEMMA = """
{{- bos_token }}{% set own = messages[0].role == 'system' %}
{%- for m in messages[1 if own else 0:] %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate.') }}{% endif %}
  {{- '<start>' ~ loop.cycle('user', 'model') ~ '\\n' }}{{ messages[0].content ~ '\\n\\n' if own and loop.first }}
  {{- m.content | trim ~ '<end>\\n' }}
{%- endfor %}{{ '<start>model\\n' if add_generation_prompt }}"""

STYLES = {
    "qwen2.5": _QWEN.replace("WORDS", "{{ m.content }}"),
    "qwen3": _QWEN.replace("WORDS", _THINKING),
    "llama3": _LLAMA3,
    "gemma": _GEMMA,
}


@cache
def tokenizer(template):
    """Of bytes. It adds a BOS itself, and its EOS isn't the token that ends a turn."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<bos>"]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", len(tokens) - 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=["<start>", "<body>", "<end>"],
        chat_template=STYLES.get(template, template),
    )
