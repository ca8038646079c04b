"""Building blocks of the Hopper kernels.

Thread blocks stay on their multiprocessors. A *tile* is 64 rows of a tensor, and its *place* the indices of the first:
one for a matrix, three for `[batch, row, column, channel]`. Kernels share the work in one of two ways.

*Workers*, of one warpgroup each, share the weights in shared memory and take tiles independently, so one's products
overlap another's arithmetic. They hold a tile as a tuple of *blocks* of 64 channels, in the register layout that the
tensor cores read and write.

A *team* is all of a program's warps on one tile, with weights' gradients in their registers. Its products come out
channel-first, `[channels, 64]`, 16 channels to a warp. So the gradient of a map's result is already the left operand
for its weight's gradient, and sums over rows stay within a warp. Norms sum over channels instead: their values pass
through shared memory into layouts that give each warp whole rows.
"""
