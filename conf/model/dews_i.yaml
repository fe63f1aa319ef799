# DEWS-I: DEWS-U with distance-weighted neighbors.
_target_: dynens.fusion.classic.DewsI
k: 10
mode: selection
combine: soft
frienemy: false
hardness: null
safe_k: null
threshold: 0.5
temperature: 0.5
