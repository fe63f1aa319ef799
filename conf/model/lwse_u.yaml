# LWSE-U: the non-negative combination of the outputs that best fits the neighbors' targets.
_target_: dynens.fusion.classic.LwseU
k: 10
mode: weighting
combine: soft
frienemy: false
hardness: null
safe_k: null
