# Antosik and Kurzynski 2011: the margin of the true class over the most probable other class.
_target_: dynens.fusion.classic.MinimumDifference
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
