"""All that Boltz's sampler does between two calls of its denoiser. It is private: `patch` is the way to it."""
