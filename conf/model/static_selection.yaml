# The learners with the best accuracy, or mean absolute error, over all rows (Kuncheva 2004).
_target_: dynens.fusion.classic.StaticSelection
accurate: 0.5
combine: hard
