# Multiple classifier behavior (Giacinto and Roli 2001): OLA on the neighbors with predictions like the query's.
_target_: dynens.fusion.classic.MCB
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
similarity: 0.7
