# DINO, with each case pushed away from its nearest neighbour.
kind: dino
repulsion: 0.1
