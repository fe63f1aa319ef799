_target_: dynens.fusion.Greedy
steps: 50
