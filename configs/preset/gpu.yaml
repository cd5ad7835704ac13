# @package _global_
# One GPU.
device: cuda
precision: bf16
train: {batch_size: 128, optimizer: adamw, learning_rate: 7.0e-4}
model: {stem_width: 32, token_width: 384, depth: 6}
sen: {start_depth: 4}
