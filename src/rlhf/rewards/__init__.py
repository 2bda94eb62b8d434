"""Rewards, which score responses.

Each `reward=` option has the module of its name, except that the four rules about length share `length.py`.
`weighted.py` sums a run's rewards, and `server.py` serves them over HTTP.
"""
