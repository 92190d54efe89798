"""Talking to the other ranks, and failing loudly.

A `Transport` moves arrays, `Collectives` gathers and reduce-scatters over it, and the `Chain`
orders them. A `Cluster` holds the meetings, under the `watchdog`, after the `selftest`.
"""
