# @package _global_
# 64 GPUs.
workers: 64
device: cuda
precision: bf16
zero: {stage: 2}
run: {checkpoint_seconds: 600}
train: {batch_size: 8192, optimizer: adamw, learning_rate: 3.0e-4}
model: {stem_width: 64, token_width: 2048, depth: 18}
sen: {start_depth: 16, k_start: 6, k_max_by_kind: {attention: 32}}
