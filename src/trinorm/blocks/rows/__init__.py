"""The one portable kit of norm, linear and gate, for rows that are independent of one another, at any width.

A planner says which `Rows` it works on, and calls one step, which is one launch, for each line of its formula. Steps
read and write the caller's tensors through *views*, and pass *operands* to each other.

| Formula | Step | Its backward |
|---|---|---|
| `LayerNorm(x)`, or `x` as it is | `norm.normalize`, `norm.convert` | `norm_backward.norm_backward` |
| `addend + factor * map(z)` | `linear.linear` | the same with transposed weights, and `sums.Sums` |
| `addend + factor * value(z) * activation(gate(z))` | `gated.gated` | `gated_backward.gated_backward` |
| `factor * map(LayerNorm(x))`, channels first, for a large product | `normed_maps.NormedMaps.apply` | its `backward` |

Layers that split their operands, or have few rows, take the products of `project`, with `adaptive_norm` between them.
"""
