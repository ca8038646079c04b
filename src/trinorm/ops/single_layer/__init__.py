"""A layer of the single track or of a diffusion transformer. It is private: `patch` is the way to it."""
