# Modified local accuracy: LCA (Woods et al. 1997) with distance-weighted neighbors.
_target_: dynens.fusion.classic.MLA
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
