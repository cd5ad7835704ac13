# @package _global_
# The defaults: under a million parameters to start with, on any machine.
