# A posteriori (Giacinto and Roli 1999): A priori, restricted to the neighbors of the predicted class.
_target_: dynens.fusion.classic.APosteriori
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
