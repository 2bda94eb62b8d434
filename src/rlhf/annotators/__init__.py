"""Annotators add to a step's branches what the objective will need, such as advantages."""
