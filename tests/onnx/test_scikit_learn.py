"""Models as skl2onnx exports them, beside the estimators themselves and ONNX Runtime."""

import warnings

import numpy as np
import pytest
import tritonclient.http as triton
from skl2onnx import to_onnx
from sklearn import (
    calibration,
    compose,
    decomposition,
    ensemble,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

import opyard
from support.models import load, normal, session_of
from support.ops_values import several

X, NEW = normal(120, 5), normal(40, 5, seed=1)
X[:, 4], NEW[:, 4] = np.arange(120) % 4, np.arange(40) % 5
NUMBER = X[:, 0] * X[:, 1] + X[:, 2] + X[:, 4] / 2
TARGETS = {
    "two": np.where(NUMBER > 0.7, 7, -3),
    "four": 10 * np.digitize(NUMBER, [-0.3, 0.7, 1.7]) + 1,
    "number": NUMBER,
    "numbers": np.stack([NUMBER, X[:, 3], -X[:, 0]], axis=1),
    "positive": abs(NUMBER),
    "none": None,
}
FOREST = ensemble.RandomForestClassifier(20, random_state=0)
COLUMNS = compose.make_column_transformer(
    (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [0, 2, 1]),
    (preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False), [4]),
)
CASES = [
    *((FOREST, each) for each in ("two", "four")),
    (ensemble.RandomForestRegressor(20, random_state=0), "numbers"),
    (ensemble.ExtraTreesRegressor(20, random_state=0), "number"),
    (ensemble.GradientBoostingClassifier(n_estimators=20, random_state=0), "two"),
    (ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), "four"),
    (ensemble.GradientBoostingRegressor(n_estimators=20, random_state=0), "number"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5), "four"),
    (ensemble.HistGradientBoostingRegressor(max_iter=20), "number"),
    (ensemble.AdaBoostClassifier(n_estimators=3, random_state=0), "two"),
    (ensemble.IsolationForest(n_estimators=2, random_state=0), "none"),
    (tree.DecisionTreeClassifier(random_state=0), "four"),
    *((linear_model.LogisticRegression(), each) for each in ("two", "four")),
    (linear_model.SGDClassifier("log_loss", random_state=0, alpha=0.1), "four"),
    (linear_model.RidgeClassifier(), "two"),
    (linear_model.Ridge(), "numbers"),
    (linear_model.PoissonRegressor(), "positive"),
    (svm.LinearSVC(), "four"),
    *((svm.SVC(probability=True, random_state=0), each) for each in ("two", "four")),
    (svm.SVC(kernel="poly", coef0=1), "two"),
    (svm.SVR(kernel="sigmoid", gamma=0.05), "number"),
    (svm.OneClassSVM(), "none"),
    (calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), "two"),
    (multiclass.OneVsRestClassifier(linear_model.LogisticRegression()), "four"),
    (naive_bayes.GaussianNB(), "four"),
    (neighbors.KNeighborsClassifier(3), "two"),
    (neural_network.MLPClassifier(8, max_iter=5, random_state=0), "four"),
    (make_pipeline(COLUMNS, linear_model.LogisticRegression()), "two"),
    (make_pipeline(preprocessing.RobustScaler(), decomposition.PCA(3)), "none"),
    (make_pipeline(preprocessing.MinMaxScaler(), preprocessing.Binarizer(threshold=0.5)), "none"),
    (make_pipeline(preprocessing.MaxAbsScaler(), preprocessing.Normalizer("l1")), "none"),
    (preprocessing.Normalizer(), "none"),
    (preprocessing.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"), "none"),
    (preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), "none"),
]


def exported(estimator, target, x=X, **options):
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        fitted = clone(estimator).fit(x, target)
        return fitted, to_onnx(fitted, x[:1], target_opset={"": 18, "ai.onnx.ml": 3}, **options)


def by_onnx_runtime(proto, x):
    """With a ZipMap's maps as a matrix."""
    return [
        np.array([list(row.values()) for row in each], np.float32) if type(each) is list else each
        for each in session_of(proto).run(None, {"X": x})
    ]


def assert_predicts(op, fitted, x):
    first, *others = several(op(x))
    with threadpool_limits(1):
        expected = fitted.predict(x) if hasattr(fitted, "predict") else fitted.transform(x)
        if is_classifier(fitted) and hasattr(fitted, "predict_proba"):
            np.testing.assert_allclose(*others, fitted.predict_proba(x), 0, 2e-5)
    np.testing.assert_allclose(first.reshape(expected.shape), expected, 1e-5, 2e-5)


@pytest.mark.heavy
@pytest.mark.parametrize(("estimator", "target"), CASES, ids=lambda x: str(x).split("(")[0])
def test_an_export_gives_what_its_estimator_and_onnx_runtime_do(unfused, estimator, target):
    fitted, proto = exported(estimator, TARGETS[target])
    op = load(unfused, proto)
    assert_predicts(op, fitted, NEW)
    ours, theirs = several(op(NEW)), by_onnx_runtime(proto, NEW)
    # Where the votes tie, ONNX Runtime's rounding chooses the label.
    for pair in list(zip(ours, theirs, strict=True))[estimator is FOREST :]:
        np.testing.assert_allclose(*pair, 1e-5, 2e-5, strict=True)


@pytest.mark.heavy
def test_boosted_trees_route_nan_as_they_were_fitted_to_and_are_served(yard, server):
    x, new = X.copy(), np.repeat(NEW, 5, axis=0)
    x[::3, 2], x[TARGETS["two"] > 0, 3], new[::2, 2], new[::3, 3], new[::7, 0] = [np.nan] * 5
    fitted, proto = exported(
        ensemble.HistGradientBoostingClassifier(max_iter=20), TARGETS["two"], x
    )
    op = load(yard, proto)
    assert_predicts(op, fitted, new)

    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        outputs = client.get_model_metadata(op.schema.name)["outputs"]
        given = triton.InferInput("X", new.shape, "FP32").set_data_from_numpy(new)
        result = client.infer(op.schema.name, [given])
    assert [(each["datatype"], len(each["shape"])) for each in outputs] == [
        ("INT64", 1),
        ("FP32", 2),
    ]
    np.testing.assert_array_equal(result.as_numpy("output_label"), fitted.predict(new))
    np.testing.assert_allclose(
        result.as_numpy("output_probability"), fitted.predict_proba(new), 0, 1e-6
    )


@pytest.mark.heavy
def test_the_votes_and_the_scores_of_pairs_of_classes(unfused):
    estimator = svm.SVC(C=0.1, kernel="linear", decision_function_shape="ovo")
    fitted, proto = exported(estimator, TARGETS["four"], options={"zipmap": False})
    label, scores = load(unfused, proto)(NEW)
    np.testing.assert_array_equal(label, fitted.predict(NEW))
    np.testing.assert_allclose(scores, fitted.decision_function(NEW), 0, 2e-5)
    _, proto = exported(estimator.set_params(decision_function_shape="ovr"), TARGETS["four"])
    for pair in zip(load(unfused, proto)(NEW), by_onnx_runtime(proto, NEW), strict=True):
        np.testing.assert_allclose(*pair, 0, 2e-5, strict=True)


@pytest.mark.heavy
@pytest.mark.parametrize("estimator", [FOREST, svm.SVC(probability=True)], ids=["forest", "SVC"])
def test_one_row_and_none(unfused, estimator):
    fitted, proto = exported(estimator, TARGETS["four"])
    op = load(unfused, proto)
    assert_predicts(op, fitted, NEW[:1])
    assert [each.shape for each in op(NEW[:0])] == [(0,), (0, 4)]


@pytest.mark.heavy
def test_a_row_on_a_threshold_goes_the_way_that_it_does_in_the_estimator(unfused):
    x = np.arange(0, 128, 2, dtype=np.float32)[:, None]
    fitted, proto = exported(tree.DecisionTreeRegressor(), np.arange(64.0) ** 2 % 61, x)
    near = np.concatenate([np.nextafter(x + 1, x + each) for each in (0, 1, 2)])
    np.testing.assert_array_equal(load(unfused, proto)(near)[:, 0], fitted.predict(near))


@pytest.mark.heavy
@pytest.mark.parametrize("zipmap", [True, False])
def test_text_labels_are_refused_with_the_way_out(yard, zipmap):
    labels = np.where(NUMBER > 0, "spam", "ham")
    _, proto = exported(linear_model.LogisticRegression(), labels, options={"zipmap": zipmap})
    with pytest.raises(opyard.Rejected, match=r"LinearClassifier: it has text labels.* LabelEnc"):
        load(yard, proto)
