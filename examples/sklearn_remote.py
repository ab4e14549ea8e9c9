"""Fit an unmodified scikit-learn pipeline on a server's device.

    pip install ".[examples]"
    python examples/sklearn_remote.py [--url URL]

The only change from local code is `yard.put`. The images stay on the server, and so do the fitted
components and coefficients.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this as it is imported

import argparse

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import opyard


def accuracy(images, labels) -> float:
    train, test, known, wanted = train_test_split(images, labels, random_state=0)
    model = make_pipeline(StandardScaler(), PCA(40), LinearDiscriminantAnalysis())
    return float(model.fit(train, known).score(test, wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", help="a running server, in place of a private one")
    args = parser.parse_args()

    sklearn.set_config(array_api_dispatch=True)
    images, labels = load_digits(return_X_y=True)
    with opyard.connect(args.url) if args.url else opyard.local() as yard:
        resident, before = (yard.put(images), yard.put(labels)), yard.traffic
        print(f"accuracy on the server's {resident[0].device}: {accuracy(*resident):.1%}")
        print(f"accuracy with NumPy: {accuracy(images, labels):.1%}")
        trips = yard.traffic.round_trips - before.round_trips
        received = yard.traffic.bytes_received - before.bytes_received
        print(f"{trips} round trips received {received // 1000:,} kB.")
        print(f"The images are {images.nbytes // 1000:,} kB.")


if __name__ == "__main__":
    main()
