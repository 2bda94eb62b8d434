"""Models: loading them, choosing their fast paths, running them on packed rows, and exporting them.

`pretrained.py` reads a model's files, and `spec.py` makes of them the `LanguageModel` of `language_model.py`. On the
way `probe.py` and `kernel_choice.py` compare each fast path with the model's own forward pass.
"""
