"""From a row of the data to the tokens that are trained.

A `split` turns each row into one or more `sequence`s. A text needs only `texts`. A chat has its
`messages` tidied, and `chats` takes each reply as the model's `template` writes it. The `trial`
tries the rows before the first step, `stops` asks whether the model can learn to end them, and the
`summary` tells the user what will be trained. `pairs` reads preference rows.

An update takes its rows in their `order`. The `layout` deals them out by their `sizes`, and `batch`
makes each micro-batch's arrays.
"""
