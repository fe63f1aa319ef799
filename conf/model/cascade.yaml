_target_: dynens.fusion.Cascade
costs: null  # each learner's cost per row, as in {small:1,large:30}; null: its measured prediction time
budget: null  # the mean cost per row; null: the lowest at which the score matches the best learner's
