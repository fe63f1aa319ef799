learners: boosters  # XGBoost, LightGBM and CatBoost
