train: generated:review_openings
eval: generated:review_openings
