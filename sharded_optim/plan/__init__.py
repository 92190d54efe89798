"""Policy, decided before any value is read.

`options` declares what users choose, `rules` what an optimizer needs, `buckets` what each stage
does with each parameter, `memory` what that costs, `choice` which set-up fits, and `facts` what the
ranks must agree on.
"""
