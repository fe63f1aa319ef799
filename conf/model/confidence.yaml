_target_: dynens.fusion.Confidence
combine: hard  # hard: vote with labels; soft: fuse probabilities
sharpness: 1.0  # weights are raised to this power
