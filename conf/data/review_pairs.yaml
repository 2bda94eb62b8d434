train: generated:review_pairs
eval: generated:review_pairs
