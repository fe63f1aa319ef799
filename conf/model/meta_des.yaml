# META-DES (Cruz et al. 2015): a naive Bayes meta-classifier predicts whether each learner is correct.
_target_: dynens.fusion.classic.MetaDES
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
k_outputs: 5
threshold: 0.5
