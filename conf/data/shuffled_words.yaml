train: generated:shuffled_words
eval: generated:shuffled_words
