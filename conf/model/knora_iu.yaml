# KNORA-Union with each vote divided by the neighbor's distance, as in deskit.
_target_: dynens.fusion.classic.KnoraIU
k: 10
mode: weighting
combine: hard
frienemy: false
hardness: null
safe_k: null
