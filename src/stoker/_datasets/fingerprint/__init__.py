"""The checks that tell whether a stored cache or pack still belongs to a dataset.

`code_digest` covers the dataset's code, `sources` its data and its files, and `probe` a few of its
samples. `attribute_watch` and `draw_watch` notice while it is read that it has changed, or that it
draws random numbers.
"""
