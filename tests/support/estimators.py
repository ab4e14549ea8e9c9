"""scikit-learn and SciPy, run on NumPy arrays and on resident ones.

SciPy reads SCIPY_ARRAY_API as it is imported, so tests run this in a process of its own.
"""

import warnings
from typing import NamedTuple

import numpy as np
import sklearn
from scipy import fft, special, stats
from sklearn import (
    datasets,
    decomposition,
    discriminant_analysis,
    kernel_approximation,
    linear_model,
    metrics,
    mixture,
    model_selection,
    naive_bayes,
    pipeline,
    preprocessing,
)

import opyard

METHODS = ("transform", "predict", "predict_proba", "score")
UFUNCS = ("erf", "erfc", "expit")


class Outcome(NamedTuple):
    local: dict[str, np.ndarray]
    remote: dict[str, np.ndarray]
    on_host: list[str]
    """The results that came back as NumPy arrays."""
    share_received: float
    """The bytes of all replies, over those of the table."""


def _fitted(estimator, methods=METHODS):
    def use(x, y):
        fitted = sklearn.clone(estimator).fit(x, y)
        offered = (name for name in methods if hasattr(fitted, name))
        return {name: getattr(fitted, name)(*(x, y)[: 1 + (name == "score")]) for name in offered}

    return use


def _called(function, **options):
    return lambda x, y: {"result": function(x, **options)}


def _discriminants(x, y):
    """The sign of each axis is that of a singular vector, which is the device's choice."""
    results = _fitted(discriminant_analysis.LinearDiscriminantAnalysis())(x, y)
    return results | {"transform": abs(results["transform"])}


def _split_and_scored(x, y):
    train, test, known, wanted = model_selection.train_test_split(x, y, random_state=0)
    predicted = naive_bayes.GaussianNB().fit(train, known).predict(test)
    scores = (metrics.accuracy_score, metrics.r2_score, metrics.mean_squared_error)
    return {score.__name__: score(wanted, predicted) for score in scores}


def _mixture(covariance_type):
    options = {"init_params": "random", "max_iter": 2, "random_state": 0}
    return _fitted(mixture.GaussianMixture(3, covariance_type=covariance_type, **options))


_RANDOMIZED = {"svd_solver": "randomized", "power_iteration_normalizer": "QR", "random_state": 0}
_SCALED_RIDGE = [preprocessing.StandardScaler(), linear_model.Ridge(solver="svd")]

USES = {
    "PCA": _fitted(decomposition.PCA(4)),
    "PCA-full": _fitted(decomposition.PCA(0.9, svd_solver="full", whiten=True)),
    "PCA-randomized": _fitted(decomposition.PCA(4, **_RANDOMIZED)),
    "Ridge": _fitted(linear_model.Ridge(solver="svd")),
    "LinearDiscriminantAnalysis": _discriminants,
    "StandardScaler": _fitted(preprocessing.StandardScaler()),
    "LogisticRegression": _fitted(linear_model.LogisticRegression()),
    "GaussianMixture": _mixture("full"),
    "rbf_kernel": lambda x, y: {"result": metrics.pairwise.rbf_kernel(x, x[:10])},
    "logsumexp": _called(special.logsumexp, axis=1),
    "zscore": _called(stats.zscore),
    "rfft": _called(fft.rfft, axis=0),
    "GaussianMixture-tied": _mixture("tied"),
    "GaussianMixture-diag": _mixture("diag"),
    "GaussianMixture-spherical": _mixture("spherical"),
    "GaussianNB": _fitted(naive_bayes.GaussianNB()),
    "RidgeCV": _fitted(linear_model.RidgeCV()),
    "PoissonRegressor": _fitted(linear_model.PoissonRegressor()),
    "MinMaxScaler": _fitted(preprocessing.MinMaxScaler()),
    "Normalizer": _fitted(preprocessing.Normalizer()),
    "Binarizer": _fitted(preprocessing.Binarizer()),
    "PolynomialFeatures": _fitted(preprocessing.PolynomialFeatures()),
    "Nystroem": _fitted(kernel_approximation.Nystroem(n_components=10, random_state=0)),
    "Pipeline": _fitted(pipeline.make_pipeline(*_SCALED_RIDGE)),
    "train_test_split": _split_and_scored,
    "softmax": _called(special.softmax, axis=1),
    **{name: _called(getattr(special, name)) for name in UFUNCS},
}


def traced(url: str, name: str, x: np.ndarray) -> np.ndarray:
    with opyard.connect(url) as yard:
        return np.asarray(yard.jit(lambda x: getattr(special, name)(x))(x))


def compare(url: str, name: str, *, dispatch: bool = True) -> Outcome:
    x, y = datasets.make_classification(
        4000, 15, n_informative=10, n_redundant=0, n_classes=3, random_state=0
    )
    with opyard.connect(url) as yard, warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
        local = USES[name](x, y)
        table, labels = yard.put(x), yard.put(y)
        before = yard.traffic.bytes_received
        with sklearn.config_context(array_api_dispatch=dispatch):
            remote = USES[name](table, labels)
        received = yard.traffic.bytes_received - before
        on_host = [key for key, each in remote.items() if isinstance(each, np.ndarray)]
        local["table"], remote["table"] = x, table
        remote = {key: np.asarray(each) for key, each in remote.items()}
    return Outcome(local, remote, on_host, received / x.nbytes)
