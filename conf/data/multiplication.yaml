train: generated:multiplication
eval: generated:multiplication
