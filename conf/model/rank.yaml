# Modified classifier rank (Sabourin et al. 1993): the number of consecutive nearest neighbors predicted correctly.
_target_: dynens.fusion.classic.Rank
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
