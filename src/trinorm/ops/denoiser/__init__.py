"""All that a sampler calls in each of its steps, as one plan. It is private: `patch` is the way to it."""
