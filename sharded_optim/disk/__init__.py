"""Offloading: all that knows that weights or state may lie on a disk.

The `locator` finds a weight's place in open `files`, which notice if they change. The `reader`
reads it from there, whole or by rows. Generating needs no more than these.

For training, `Disk` is the `Storage`. It has a `scratch` folder, whose `speed` can be measured.
`frozen` weights get the `source` `InFiles`, and training state gets the backing `Spill`.

`system` has what must be said to macOS or Linux about all these files.
"""
