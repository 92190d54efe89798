"""Reading what users wrote, before any model loads.

`options` merges `flags` and the `sections` of a `config_file`, by a table of `rules` built from
`values`, and collects its `findings`. `data` reads `jsonl`.
"""
