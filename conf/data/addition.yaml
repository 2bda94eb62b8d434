train: generated:addition
eval: generated:addition
