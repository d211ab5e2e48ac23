"""Small models that are really trained, with labelled samples that they have not seen."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from support import save

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SCENES = ["astronaut", "chelsea", "coffee", "rocket"]


def write_classes(folder, pictures, labels, names):
    """A folder for each class. Files in different folders have equal names."""
    files = []
    for picture, label in zip(pictures, labels, strict=True):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        files.append(folder / names[label] / f"{len(list((folder / names[label]).iterdir()))}.png")
        Image.fromarray(picture).save(files[-1])
    return files


@pytest.fixture(scope="session")
def digit_classifier(tmp_path_factory):
    """A perceptron for scikit-learn's handwritten digits. Its tensor `hidden` serves as an embedding."""
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    folder, digits = tmp_path_factory.mktemp("classifier"), load_digits()
    pixels, labels = (digits.images * 15).astype(np.uint8), digits.target
    rows = pixels.reshape(-1, 64) / 255
    # Gradient descent gives the same weights on each processor. L-BFGS blows rounding differences up.
    descent = {"solver": "sgd", "batch_size": 300, "learning_rate_init": 0.1, "tol": 1e-5, "max_iter": 2000}
    fitted = MLPClassifier((24,), alpha=1, random_state=0, **descent).fit(rows[:300], labels[:300])
    tensors = dict(zip(("w0", "w1", "b0", "b1"), map(np.float32, (*fitted.coefs_, *fitted.intercepts_)), strict=True))
    text = """g (float[1,1,8,8] x) => (float[1,10] logits) {
        f = Flatten(x)  g = Gemm(f, w0, b0)  hidden = Relu(g)  logits = Gemm(hidden, w1, b1) }"""
    (folder / "classes.txt").write_text("\n".join(DIGITS) + "\n")
    unseen = slice(1000, 1240)
    return SimpleNamespace(
        model=save(folder / "digits.onnx", text, **tensors),
        classes=folder / "classes.txt",
        folder=folder / "digits",
        files=write_classes(folder / "digits", pixels[unseen], labels[unseen], DIGITS),
        labels=labels[unseen],
        scores=fitted.predict_proba(rows[unseen]),
        hidden=np.maximum(rows[unseen] @ fitted.coefs_[0] + fitted.intercepts_[0], 0),
    )


@pytest.fixture(scope="session")
def scene_classifier(tmp_path_factory):
    """Which of four photos a crop is from. It takes BGR pixels from -1 to 1."""
    import skimage.data
    from sklearn.linear_model import LogisticRegression

    folder, random = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    photos, labels = [getattr(skimage.data, name)() for name in SCENES], np.arange(440) % 4
    corners = random.integers(0, 40, (len(labels), 2))
    crops = np.stack(
        [photos[at][y : y + 256 : 16, x : x + 256 : 16] for at, (y, x) in zip(labels, corners, strict=True)]
    )
    colours = (crops[..., ::-1] / 127.5 - 1).mean((1, 2))
    fitted = LogisticRegression(C=1e4, max_iter=2000).fit(colours[:400], labels[:400])
    text = """g (float[1,3,16,16] x) => (float[1,4] p) {
        m = GlobalAveragePool(x)  f = Flatten(m)  y = Gemm(f, w, b)  p = Softmax(y) }"""
    model = save(folder / "scenes.onnx", text, w=np.float32(fitted.coef_.T), b=np.float32(fitted.intercept_))
    write_classes(folder / "crops", crops[400:], labels[400:], SCENES)
    return SimpleNamespace(model=model, folder=folder / "crops")
