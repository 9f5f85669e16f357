"""Explains a slow, leaking or stuck input pipeline.

`agent` measures inside the watched processes and writes a trace; `watch` folds the trace into a
`Run`; `findings` judges the run; `report` writes the result.
"""
