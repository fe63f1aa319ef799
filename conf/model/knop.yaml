# k-nearest output profiles (Cavalin et al. 2012, 2013): KNORA-Union with neighbors in the space of outputs.
_target_: dynens.fusion.classic.KNOP
k: 7
mode: weighting
combine: hard
frienemy: false
hardness: null
safe_k: null
