"""Objectives, which turn a micro-batch into a loss, and the formulas for losses and advantages that they use."""
