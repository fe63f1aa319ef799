learners: strong  # diverse scikit-learn learners
