# @package _global_
# 64 GPUs.
workers: 64
device: cuda
zero: {stage: 2}
run: {checkpoint_seconds: 600}
model: {stem_width: 64, token_width: 2048, depth: 18}
sen: {start_depth: 16, k_start: 6, k_max_by_kind: {attention: 32}}
