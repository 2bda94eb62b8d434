"""Images in prompts: their files, their places in a text, and the tokens that a model's processor gives them."""
