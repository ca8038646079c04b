"""The kernel of attention over tokens for H100 and H200."""
