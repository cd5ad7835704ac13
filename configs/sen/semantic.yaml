# Prune the groups that respond least to P.
utility: semantic
