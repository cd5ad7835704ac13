# @package _global_
# One GPU.
device: cuda
model: {stem_width: 32, token_width: 384, depth: 6}
sen: {start_depth: 4}
