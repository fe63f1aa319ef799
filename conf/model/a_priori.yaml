# A priori (Giacinto and Roli 1999): the probability predicted for the neighbors' true classes.
_target_: dynens.fusion.classic.APriori
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
