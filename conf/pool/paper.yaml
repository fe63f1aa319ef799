learners: paper  # knn, svm and tree
