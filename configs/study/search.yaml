# Search k_max and the growth schedule.
kind: search
