# @package _global_
# Patterns with arbitrary labels, of which half the data shows only some.
defaults:
  - _planted
  - _self_
study: {planted: data}
model: {stem_width: 8, token_width: 32}
train: {learning_rate: 0.01}
