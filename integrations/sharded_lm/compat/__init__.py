"""All that leans on the internals of mlx-lm and other trainers, and fails clearly if they change.

`reuse` and `dry_run` call its functions with other helpers. `saves` serves a trainer's own saves.
`recurrence` puts `delta_rule` in place of its loop over tokens, once `delta_proofs` allow that.
"""
