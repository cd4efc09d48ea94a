"""The experiments of `jaxpg reproduce` and docs/results.md. `catalog` lists them.

Each experiment has a `list_*jobs` function, whose jobs train or measure and return a DataFrame of
measurements, and a `write_*report` function, which needs only those measurements.

Stored directories must still resume and redraw. So these never change: the names of experiments
and subdirectories, the settings and labels of each grid, and the measurements' column names.
"""
