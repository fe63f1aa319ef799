# Overall local accuracy (Woods et al. 1997). In regression, the lowest mean absolute error.
_target_: dynens.fusion.classic.OLA
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
