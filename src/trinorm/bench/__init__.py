"""The benchmark: `case` says how to write a suite, `measure` runs one, and `report`, `table` and `plot` present it."""
