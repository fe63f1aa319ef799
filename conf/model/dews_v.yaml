# DEWS-V: DEWS-U with a penalty on the variance of the error over the neighbors.
_target_: dynens.fusion.classic.DewsV
k: 10
mode: selection
combine: soft
frienemy: false
hardness: null
safe_k: null
threshold: 0.5
temperature: 0.5
