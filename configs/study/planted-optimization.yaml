# @package _global_
# An easy task, and a learning rate that is far too low.
defaults:
  - _planted
  - _self_
study: {planted: optimization}
train: {learning_rate: 3.0e-5}
