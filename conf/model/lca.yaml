# Local class accuracy (Woods et al. 1997): accuracy on the neighbors of the learner's predicted class.
_target_: dynens.fusion.classic.LCA
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
