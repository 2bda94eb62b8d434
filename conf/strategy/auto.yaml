defaults:
  - single
