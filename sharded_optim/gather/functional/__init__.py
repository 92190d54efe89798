"""Calling a module with other arrays than those it holds.

A layer's replay, a block's tiles and a head's chunks all do so, and all in this way. They take a
`blueprint` of the module, and `call` plain copies that are built from it. A copy can stand for the
module only if the call has no side `effects`.
"""
