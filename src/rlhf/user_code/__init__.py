"""Imports and runs the Python code that users supply: reward functions, tools, environments and losses."""
