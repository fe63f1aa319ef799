# DEWS-T: DEWS-I, but an error with a linear trend in the distance is extrapolated to the query.
_target_: dynens.fusion.classic.DewsT
k: 10
mode: selection
combine: soft
frienemy: false
hardness: null
safe_k: null
threshold: 0.5
temperature: 0.5
r2: 0.7
