# @package reward.code
_target_: rlhf.rewards.code.CodeSettings
kind: code  # the share of the row's tests that the response's last code block passes, in a sandbox
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
column: tests  # of the data, with Python statements or pairs of input and output
require_all: false  # pay 1 for passing every test, else 0, and stop at the first that fails
timeout_seconds: 5  # of processor time, for each test
memory_mb: 1024  # of address space, for each test
output_mb: 16  # that each test may print
concurrency: 4  # tests that run at a time from each process
