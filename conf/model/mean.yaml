_target_: dynens.fusion.Mean
