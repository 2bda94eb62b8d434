"""Each algorithm is a class of settings that picks a source of groups, annotators and an objective."""
