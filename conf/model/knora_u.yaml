# KNORA-Union (Ko et al. 2008): one vote for each neighbor that a learner predicts correctly.
_target_: dynens.fusion.classic.KnoraU
k: 7
mode: weighting
combine: hard
frienemy: false
hardness: null
safe_k: null
