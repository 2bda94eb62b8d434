train: generated:reversed_words
eval: generated:reversed_words
