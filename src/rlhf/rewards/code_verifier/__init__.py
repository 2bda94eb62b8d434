"""Reads a row's tests and runs a response's code against them in a sandbox, for `reward=code`."""
