# Train at k_max from the start, without edits.
rule: none
