"""The triangle update's kernels. Importing any of them needs Triton."""
