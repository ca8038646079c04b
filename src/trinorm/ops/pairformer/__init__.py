"""A whole Pairformer layer in place, for inference. A stack replays its one plan on the weights of each layer."""
