"""How `reward=model` turns a response into the token ids that a reward model scores."""
