# LWSE-I: LWSE-U with distance-weighted neighbors.
_target_: dynens.fusion.classic.LwseI
k: 10
mode: weighting
combine: soft
frienemy: false
hardness: null
safe_k: null
