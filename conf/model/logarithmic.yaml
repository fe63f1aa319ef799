# Antosik and Kurzynski 2011: the true class's probability, raised to the power that maps 1 / C to 0.5.
_target_: dynens.fusion.classic.Logarithmic
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
