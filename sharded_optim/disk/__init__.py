"""Offloading: all that knows that weights or state may lie on a disk.

`Disk` is the `Storage`. It has a `scratch` folder, whose `speed` can be measured.

- Frozen weights get the `source` `InFiles`. `frozen` finds them in the model's `files`, and a
  compiled step takes them through `reads` and `rows`.
- Training state gets the backing `Spill`.
- Inference needs no storage. It finds the `places` of weights, and reads them `direct`.
"""
