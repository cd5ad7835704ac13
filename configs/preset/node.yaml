# @package _global_
# One machine with 8 GPUs.
workers: 8
device: cuda
zero: {stage: 2}
model: {stem_width: 64, token_width: 1024, depth: 16}
sen: {start_depth: 14, k_start: 4, k_max_by_kind: {attention: 16}}
