# Randomized reference classifier (Woloszynski and Kurzynski 2011).
_target_: dynens.fusion.classic.RRC
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
