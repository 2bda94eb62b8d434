"""Turns the user's data files into tokenised records that an algorithm trains on.

`loading` is the way in. For each source, `sources` and `readers` yield rows, `columns` finds which column holds each
field, and a shape from `shapes` converts each row to tokens and a loss mask. `preprocessing` does that in several
processes, and `cache` stores the result as `records`.
"""
