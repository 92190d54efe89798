"""Reading what users wrote, before any model loads.

`options` merges flags and a `config_file`, by `rules` built from `values`. `data` reads `jsonl`.
"""
