# The second post's objective: a student learns from its own slow average.
kind: dino
repulsion: 0
