# DEWS-U: a softmax over the mean log loss, or absolute error, on the neighbors.
_target_: dynens.fusion.classic.DewsU
k: 10
mode: selection
combine: soft
frienemy: false
hardness: null
safe_k: null
threshold: 0.5
temperature: 0.5
