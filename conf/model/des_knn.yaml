# DES-KNN (Soares et al. 2006): of the locally most accurate learners, the most diverse.
_target_: dynens.fusion.classic.DesKNN
k: 7
mode: selection
combine: hard
frienemy: false
hardness: null
safe_k: null
accurate: 0.5
diverse: 0.3
