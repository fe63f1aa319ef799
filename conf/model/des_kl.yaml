# DES-KL (Woloszynski et al. 2012): the KL divergence from the uniform distribution, negated for a wrong prediction.
_target_: dynens.fusion.classic.DesKL
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
