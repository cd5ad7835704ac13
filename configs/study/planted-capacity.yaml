# @package _global_
# The label takes two filters to see, and the baseline has one.
defaults:
  - _planted
  - _self_
study: {planted: capacity}
model: {stem_width: 2}
sen: {k_max: 1}
train: {steps: 250, learning_rate: 0.006}
