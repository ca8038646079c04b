"""The layers of a diffusion transformer, over tokens or windows of atoms. It is private: `patch` is the way to it."""
