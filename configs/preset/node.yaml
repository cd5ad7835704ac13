# @package _global_
# One machine with 8 GPUs.
workers: 8
device: cuda
precision: bf16
zero: {stage: 2}
train: {batch_size: 1024, optimizer: adamw, learning_rate: 5.0e-4}
model: {stem_width: 64, token_width: 1024, depth: 16}
sen: {start_depth: 14, k_start: 4, k_max_by_kind: {attention: 16}}
