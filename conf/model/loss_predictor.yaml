_target_: dynens.fusion.LossPredictor
combine: hard  # hard: vote with labels; soft: fuse probabilities
sharpness: 1.0  # weights are raised to this power
max_learners: null  # run only this many learners on each new row
