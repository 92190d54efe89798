"""What a rank holds between steps.

The `Store` has the `shards`, which `loading` fills. A `Storage` gives each bucket a `Backing`, in
which its shards lie, and a `Source`, from which its whole weights come.

`placeholders` stand in the model for weights, and `guards` refuse their misuse. `status` records
faults and skipped updates, `integrity` any change that was cut short, and `partial_update` a step
that only half returned. `sync` makes the ranks meet around a compiled step. `progress` is for
displays.
"""
