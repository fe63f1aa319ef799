# KNORA-Eliminate (Ko et al. 2008): the learners that are correct on the most consecutive nearest neighbors.
_target_: dynens.fusion.classic.KnoraE
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
