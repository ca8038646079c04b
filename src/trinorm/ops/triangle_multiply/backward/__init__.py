"""The triangle update's backward pass: the forward's stages in reverse."""
