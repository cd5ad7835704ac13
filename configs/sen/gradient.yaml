# Prune the groups on which the loss depends least.
utility: gradient
