# DES-MI (García et al. 2018): local accuracy with higher weights for the locally rare classes.
_target_: dynens.fusion.classic.DesMI
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
accurate: 0.4
alpha: 0.9
