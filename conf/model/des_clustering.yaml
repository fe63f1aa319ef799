# DES-Clustering (Soares et al. 2006): in each k-means cluster, the most diverse of the most accurate learners.
_target_: dynens.fusion.classic.DesClustering
accurate: 0.5
combine: hard
diverse: 0.33
cells: 5
