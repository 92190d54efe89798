"""A step's memory without running it.

An `Estimate` traces a few of the model's `blocks`, and `lifetimes` plays the graph on paper.
"""
