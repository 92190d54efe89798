"""Saving and loading.

`checkpoints` are a `manifest` and a `tensorfile`, whose `header` says where each tensor lies. Both
are written as `files` that a crash cannot tear. A weights file may hold some modules `replaced`.
"""
