"""Gather, release, regather and reduce-scatter.

`proxies` send the model's calls and reads to the `engine`, which gets weights by `fetching`,
differentiates a layer by `replay` and hands its gradients to `backward`. `lookup`, `edits` and
`scaling` are special cases, and `guests` are models that are only run.
"""
