import pytest
from sklearn.naive_bayes import GaussianNB

from tests.storage.helpers import fit_model


@pytest.fixture
def model_directory(tmp_path):
    """The directory of a saved model with one learner, named "bayes"."""
    fit_model([("bayes", GaussianNB())]).save(tmp_path / "model")
    return tmp_path / "model"
