"""The kinds of record that algorithms ask for, such as prompts or preference pairs, and how a row becomes each."""
