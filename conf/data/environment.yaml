train: environment:train
eval: environment:eval
