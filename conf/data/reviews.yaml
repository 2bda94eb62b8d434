train: generated:reviews
eval: generated:reviews
