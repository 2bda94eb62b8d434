defaults:
  - hf
