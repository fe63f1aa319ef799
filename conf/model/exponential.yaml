# Antosik and Kurzynski 2011: competence that is exponential in the odds of the true class.
_target_: dynens.fusion.classic.Exponential
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
