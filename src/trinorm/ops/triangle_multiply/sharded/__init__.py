"""The triangle update of a pair representation whose rows are spread over the ranks of a process group."""
