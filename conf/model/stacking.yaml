_target_: dynens.fusion.Stacking
