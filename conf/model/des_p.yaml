# DES-Performance (Woloszynski et al. 2012): the learners whose local accuracy exceeds a random classifier's.
_target_: dynens.fusion.classic.DesP
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
