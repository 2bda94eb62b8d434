train: generated:counting
eval: generated:counting
