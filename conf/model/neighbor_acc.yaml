_target_: dynens.fusion.NeighborAccuracy
k: 30
exact: false  # run the k-NN search at prediction time, instead of the MLP that approximates it
combine: hard  # hard: vote with labels; soft: fuse probabilities
sharpness: 1.0  # weights are raised to this power
max_learners: null  # run only this many learners on each new row
