_target_: dynens.fusion.BestSingle
