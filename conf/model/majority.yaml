_target_: dynens.fusion.Majority
