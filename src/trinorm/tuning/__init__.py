"""Launch configurations: where they come from, how they are found, and how they are stored."""
