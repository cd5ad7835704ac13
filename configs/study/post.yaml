# @package _global_
# The third post's own setting: masks on a frozen self-supervised backbone, with only TokenProjection evolving.
task: segment
model: {depth: 1}
sen: {kinds: [projection], k_start: 1, k_max: 2, keep: 1, k_max_by_kind: {tokenizer: 1, gmlp: 1, attention: 1, decoder: 2, head: 2}}
study: {kind: claim, ladder: [2, 8]}
