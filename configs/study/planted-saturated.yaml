# @package _global_
# An easy task with noisy labels, which the baseline already solves.
defaults:
  - _planted
  - _self_
study: {planted: saturated}
